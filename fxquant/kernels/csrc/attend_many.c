/* Attention over many queries. Each lane is a query row, so the softmax needs no horizontal
 * reduction, and keys and values are read as they lie, a scalar at a time. */
#include "attention.h"

typedef struct {
    const float *rows;
    int64_t stride;
} float_rows;

INLINE void widen_rows(const cache *c, const char *row, int64_t count, int64_t width, float *out,
                       const int64_t type) {
    const codec fixed = make_codec(&c->rows.grid);
    const int64_t size = element_size(type), stride = c->rows.strides[2] * size;
    for (int64_t i = 0; i < count; i++, row += stride, out += round_up(width, LANES)) {
        codec grid = row_codec(c, row, width, fixed, type);
        for (int64_t k = 0; k < width; k += LANES)
            store(out + k, load_some(row + k * size, type, &grid, width - k));
    }
}

static float_rows as_floats(const cache *c, int64_t batch, int64_t head, int64_t first, int64_t count,
                            int64_t width, float *scratch) {
    const char *row = element_at(&c->rows, batch, head, first);
    if (c->rows.type == TYPE_F32)
        return (float_rows){(const float *)row, c->rows.strides[2]};
    if (c->rows.type == TYPE_F16)
        widen_rows(c, row, count, width, scratch, TYPE_F16);
    else
        widen_rows(c, row, count, width, scratch, c->rows.type);
    return (float_rows){scratch, round_up(width, LANES)};
}

typedef struct {
    sight rows[PANEL];
    vi firsts[2], stops[2];
    int64_t count;
    sight any, all; /* what some row sees, and what every row sees */
} sights;

static void find_sights(const attend_step *s, int64_t batch, int64_t head, int64_t first, sights *to) {
    to->count = MIN(PANEL, s->group * s->queries - first);
    to->any = (sight){.first = INT64_MAX, .stop = 0};
    to->all = (sight){.first = 0, .stop = INT64_MAX, .plain = true};
    for (int64_t lane = 0; lane < PANEL; lane++) {
        bool as_before = lane >= to->count || (lane && (first + lane) % s->group && s->mask.strides[1] == 0);
        sight seen = as_before ? to->rows[lane - 1] : find_sight(s, batch, head, first + lane);
        to->rows[lane] = seen;
        to->firsts[lane / LANES][lane % LANES] = seen.first;
        to->stops[lane / LANES][lane % LANES] = seen.stop;
        to->any.first = MIN(to->any.first, seen.first);
        to->any.stop = MAX(to->any.stop, seen.stop);
        to->all.first = MAX(to->all.first, seen.first);
        to->all.stop = MIN(to->all.stop, seen.stop);
        to->all.plain &= seen.plain;
    }
}

static void mask_block(const attend_step *s, const sights *seen, int64_t first, int64_t count,
                       float *scores) {
    if (!seen->all.plain) {
        for (int64_t lane = 0; lane < seen->count; lane++)
            for (int64_t i = 0; i < count; i++) {
                float *score = scores + i * PANEL + lane;
                *score = mask_score(s, &seen->rows[lane], first + i, *score);
            }
    } else if (first < seen->all.first || first + count > seen->all.stop) {
        for (int64_t i = 0; i < 2 * count; i++) {
            int32_t key = first + i / 2;
            vi visible = (key >= seen->firsts[i % 2]) & (key < seen->stops[i % 2]);
            store(scores + i * LANES, choose(visible, load(scores + i * LANES), splat(-INFINITY)));
        }
    }
}

/* Turns half a panel's scores into weights, and rescales what its rows have gathered so far. */
static void update_softmax(float *scores, int64_t count, float *sums, int64_t width, vf *top, vf *total) {
    vf highest = *top, added = splat(0);
    for (int64_t i = 0; i < count; i++)
        highest = maximum(load(scores + i * PANEL), highest);
    for (int64_t i = 0; i < count; i++) {
        vf weight = exponential(load(scores + i * PANEL) - highest);
        store(scores + i * PANEL, weight);
        added += weight;
    }
    vf fade = exponential(*top - highest);
    for (int64_t k = 0; k < width; k++)
        store(sums + k * PANEL, load(sums + k * PANEL) * fade);
    *total = *total * fade + added;
    *top = highest;
}

/* A head's rows are short and far apart, so the hardware would fetch them one after the other. */
INLINE void prefetch_rows(const attend_step *s, const operand *o, int64_t batch, int64_t head,
                          int64_t first) {
    for (int64_t row = first; row < MIN(first + PANEL, s->group * s->queries); row++) {
        const char *start = element_at(o, batch, head * s->group + row % s->group, row / s->group);
        for (int64_t at = 0; at < s->width * (int64_t)sizeof(float); at += 64)
            __builtin_prefetch(start + at, 0, 2);
    }
}

void attend_many(const attend_step *s, int64_t batch, int64_t head, int64_t first, char *scratch) {
    const int64_t width = s->width;
    float *queries = (float *)scratch, *sums = queries + width * PANEL;
    float *scores = sums + width * PANEL, *widened = scores + KEY_BLOCK * PANEL;
    if (!first)
        prefetch_rows(s, &s->query, batch, head, 0);
    prefetch_rows(s, &s->query, batch, head, first + PANEL); /* for the next task */
    prefetch_rows(s, &s->output, batch, head, first);
    sights seen;
    find_sights(s, batch, head, first, &seen);
    memset(queries, 0, 2 * width * PANEL * sizeof(float));
    for (int64_t lane = 0; lane < seen.count; lane++) {
        load_query(s, batch, head, first + lane, widened);
        for (int64_t k = 0; k < width; k++)
            queries[k * PANEL + lane] = widened[k];
    }
    vf tops[2] = {splat(LEAST_SCORE), splat(LEAST_SCORE)}, totals[2] = {splat(0), splat(0)};
    for (int64_t key = seen.any.first; key < seen.any.stop; key += KEY_BLOCK) {
        int64_t count = MIN(KEY_BLOCK, seen.any.stop - key);
        float_rows keys = as_floats(&s->keys, batch, head, key, count, width, widened);
        multiply_floats(keys.rows, keys.stride, 1, count, queries, width, scores, false);
        cap_scores(s, scores, count * PANEL);
        mask_block(s, &seen, key, count, scores);
        for (int h = 0; h < 2; h++)
            update_softmax(scores + h * LANES, count, sums + h * LANES, width, tops + h, totals + h);
        float_rows values = as_floats(&s->values, batch, head, key, count, width, widened);
        multiply_floats(values.rows, 1, values.stride, width, scores, count, sums, true);
    }
    for (int h = 0; h < 2; h++) {
        vf inverse = choose(totals[h] == 0, splat(0), 1.0f / totals[h]);
        for (float *at = sums + h * LANES; at < sums + width * PANEL; at += PANEL)
            store(at, load(at) * inverse);
    }
    for (int64_t lane = 0; lane < seen.count; lane++) {
        float *out = output_row(s, batch, head, first + lane);
        for (int64_t k = 0; k < width; k++)
            out[k] = sums[k * PANEL + lane];
    }
}

int64_t attend_many_scratch(const attend_step *s) {
    int64_t floats = (2 * s->width + KEY_BLOCK) * PANEL + KEY_BLOCK * round_up(s->width, LANES);
    return floats * sizeof(float);
}
