/* Attention while decoding: a few query rows stream once through a head's cache. */
#include "attention.h"

/* Query rows that share each load of a key or a value. */
#define SHARING 4
/* Vectors of a value row that are summed at a time. */
#define VALUE_VECTORS (LANES == 8 ? 2 : 4)

typedef struct {
    const cache *side;
    const char *rows;
    int64_t stride, width, count;
    int64_t ahead; /* bytes from these rows to the ones that are read next */
    codec grid;
} key_block;

/* Scores are [row][KEY_BLOCK]. */
INLINE void score_keys(const key_block b, const float *queries, float *scores, const int rows,
                       const int64_t type) {
    const int keys = rows <= 2 || LANES != 8 ? 4 : 2; /* as many as there are registers for */
    for (int64_t key = 0; key < b.count; key += keys) {
        vf sums[SHARING][4] = {0};
        const char *row[4];
        codec grids[4];
        UNROLL for (int i = 0; i < keys; i++) {
            row[i] = b.rows + MIN(key + i, b.count - 1) * b.stride;
            grids[i] = row_codec(b.side, row[i], b.width, b.grid, type);
        }
        for (int64_t k = 0; k < b.width; k += LANES) {
            UNROLL for (int i = 0; i < keys; i++) {
                const char *at = row[i] + k * element_size(type);
                __builtin_prefetch(at + b.ahead);
                vf x = load_whole(at, type, grids[i]);
                UNROLL for (int r = 0; r < rows; r++) sums[r][i] += x * load(queries + r * b.width + k);
            }
        }
        UNROLL for (int r = 0; r < rows; r++) {
            float four[4];
            sum_lanes4(four, sums[r][0], sums[r][1], sums[r][2], sums[r][3]);
            memcpy(scores + r * KEY_BLOCK + key, four, keys * sizeof(float));
        }
    }
}

INLINE void weigh_vectors(const key_block b, int64_t start, const float *scores, float *results,
                          const int rows, const int vectors, const int64_t type) {
    vf sums[SHARING][VALUE_VECTORS];
    UNROLL for (int r = 0; r < rows; r++) {
        UNROLL for (int v = 0; v < vectors; v++) {
            sums[r][v] = load(results + r * (b.width + 2) + start + v * LANES);
        }
    }
    for (int64_t key = 0; key < b.count; key++) {
        const char *row = b.rows + key * b.stride;
        codec grid = row_codec(b.side, row, b.width, b.grid, type);
        UNROLL for (int v = 0; v < vectors; v++) {
            const char *at = row + (start + v * LANES) * element_size(type);
            if (v * LANES * element_size(type) % 64 == 0)
                __builtin_prefetch(at + b.ahead);
            vf x = load_whole(at, type, grid);
            UNROLL for (int r = 0; r < rows; r++) sums[r][v] += x * scores[r * KEY_BLOCK + key];
        }
    }
    UNROLL for (int r = 0; r < rows; r++) {
        UNROLL for (int v = 0; v < vectors; v++) {
            store(results + r * (b.width + 2) + start + v * LANES, sums[r][v]);
        }
    }
}

INLINE void weigh_values(const key_block b, const float *scores, float *results, const int rows,
                         const int64_t type) {
    int64_t k = 0;
    for (; k + VALUE_VECTORS * LANES <= b.width; k += VALUE_VECTORS * LANES)
        weigh_vectors(b, k, scores, results, rows, VALUE_VECTORS, type);
    for (; k < b.width; k += LANES)
        weigh_vectors(b, k, scores, results, rows, 1, type);
}

/* Turns one row's scores into weights, and rescales what the row has gathered so far. */
static void update_softmax(const attend_step *s, const sight *seen, int64_t first, int64_t count,
                           float *scores, float *result) {
    cap_scores(s, scores, count);
    for (int64_t i = count; i < KEY_BLOCK; i++)
        scores[i] = -INFINITY;
    if (!seen->plain || first < seen->first || first + count > seen->stop)
        for (int64_t i = 0; i < count; i++)
            scores[i] = mask_score(s, seen, first + i, scores[i]);
    vf tops = splat(result[s->width]), total = splat(0);
    for (int i = 0; i < KEY_BLOCK; i += LANES)
        tops = maximum(load(scores + i), tops);
    float top = max_lanes(tops);
    for (int i = 0; i < KEY_BLOCK; i += LANES) {
        vf weight = exponential(load(scores + i) - top);
        store(scores + i, weight);
        total += weight;
    }
    if (top > result[s->width]) {
        vf fade = exponential(splat(result[s->width] - top));
        for (int64_t k = 0; k < s->width; k += LANES)
            store(result + k, load(result + k) * fade);
        result[s->width] = top;
        result[s->width + 1] *= fade[0];
    }
    result[s->width + 1] += sum_lanes(total);
}

INLINE void attend_rows(const attend_step *s, const key_block keys, const key_block values, int64_t first,
                        const sight *seen, const float *queries, float *results, const int rows,
                        const int64_t type) {
    _Alignas(64) float scores[SHARING * KEY_BLOCK];
    score_keys(keys, queries, scores, rows, type);
    for (int r = 0; r < rows; r++)
        update_softmax(s, seen + r, first, keys.count, scores + r * KEY_BLOCK, results + r * (s->width + 2));
    weigh_values(values, scores, results, rows, type);
}

INLINE key_block block_at(const cache *c, int64_t batch, int64_t head, int64_t first, int64_t count,
                          int64_t width) {
    int64_t stride = c->rows.strides[2] * element_size(c->rows.type);
    const char *rows = element_at(&c->rows, batch, head, first);
    return (key_block){c, rows, stride, width, count, 0, make_codec(&c->rows.grid)};
}

static void attend_block(const attend_step *s, const key_block keys, const key_block values, int64_t first,
                         const sight *seen, const float *queries, float *results, int64_t rows) {
#define ATTEND(rows, type) attend_rows(s, keys, values, first, seen, queries, results, rows, type)
#define ATTEND_TYPE(type)                                                                                    \
    (rows == 1   ? ATTEND(1, type)                                                                           \
     : rows == 2 ? ATTEND(2, type)                                                                           \
     : rows == 3 ? ATTEND(3, type)                                                                           \
                 : ATTEND(4, type))
    switch (s->keys.rows.type) {
    case TYPE_F32:
        return ATTEND_TYPE(TYPE_F32);
    case TYPE_F16:
        return ATTEND_TYPE(TYPE_F16);
    default:
        return ATTEND_TYPE(s->keys.rows.type);
    }
}

void attend_few(const attend_step *s, int64_t batch, int64_t head, int64_t first, int64_t stop,
                float *results, char *scratch) {
    const int64_t rows = s->group * s->queries, width = s->width;
    float *queries = (float *)scratch;
    sight seen[FEW_QUERIES];
    int64_t earliest = stop, latest = first;
    memset(results, 0, rows * (width + 2) * sizeof(float));
    for (int64_t row = 0; row < rows; row++) {
        load_query(s, batch, head, row, queries + row * width);
        results[row * (width + 2) + width] = LEAST_SCORE;
        seen[row] = find_sight(s, batch, head, row);
        earliest = MIN(earliest, seen[row].first);
        latest = MAX(latest, seen[row].stop);
    }
    stop = MIN(stop, latest);
    for (int64_t key = MAX(first, earliest); key < stop; key += KEY_BLOCK) {
        int64_t count = MIN(KEY_BLOCK, stop - key);
        key_block keys = block_at(&s->keys, batch, head, key, count, width);
        key_block values = block_at(&s->values, batch, head, key, count, width);
        keys.ahead = (intptr_t)values.rows - (intptr_t)keys.rows;
        values.ahead = KEY_BLOCK * keys.stride - keys.ahead;
        for (int64_t row = 0; row < rows; row += SHARING)
            attend_block(s, keys, values, key, seen + row, queries + row * width, results + row * (width + 2),
                         MIN(SHARING, rows - row));
    }
}

int64_t attend_few_scratch(const attend_step *s) { return FEW_QUERIES * s->width * sizeof(float); }
