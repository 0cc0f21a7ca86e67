/* The delta rule and the selective scan, a token at a time.
 *
 * Each value channel has its own part of the state. So a few channels go through all the tokens while their
 * part stays in the L1 cache, and the state in memory is read once and written once. */
#include "kernels.h"

#define DELTA_VECTORS 4
#define DELTA_COLUMNS (DELTA_VECTORS * LANES)
#define SCAN_ROWS 4
/* Elements of state, times tokens, in a task. */
#define TASK_WORK 8192
/* A scan's heads may be one channel each. Neighbours then share cache lines, so they take a few tokens by
 * turns. */
#define NARROW_HEADS 64
#define NARROW_TOKENS 4

typedef struct {
    const recur_step *step;
    int64_t batch, number, group;
    const float *past;
    float *present;
} head;

INLINE float *row_at(const operand *o, const head *h, int64_t token, int64_t index) {
    return (float *)o->data + h->batch * o->strides[0] + token * o->strides[1] + index * o->strides[2];
}

INLINE vf decay_of(const float *log_decay, int64_t decay_width, int64_t k) {
    return exponential(decay_width == 1 ? splat(*log_decay) : load_floats(log_decay + k, decay_width - k));
}

/* A token's decay for each row of the state, and its key times that, which reads the state before it decays.
 */
static void prepare_token(const head *h, int64_t token, float *decay, float *reader) {
    const recur_step *s = h->step;
    const float *key = row_at(&s->key, h, token, h->group),
                *log_decay = row_at(&s->log_decay, h, token, h->number);
    vf kept = splat(0);
    for (int64_t k = 0; k < s->key_width; k += LANES) {
        if (k < s->decay_width)
            kept = decay_of(log_decay, s->decay_width, k);
        store(decay + k, kept);
        store(reader + k, kept * load_floats(key + k, s->key_width - k));
    }
}

/* The pass that updates the state for one token also reads it for the next. */
static void delta_columns(const head *h, int64_t column, float *scratch) {
    const recur_step *s = h->step;
    const int64_t rows = s->key_width, width = s->value_width, padded = round_up(rows, LANES);
    float *decays = scratch, *reader = decays + 2 * padded, *tile = reader + padded;
    int64_t counts[DELTA_VECTORS];
    vf read[DELTA_VECTORS] = {0};
    UNROLL for (int v = 0; v < DELTA_VECTORS; v++) counts[v] = width - column - v * LANES;
    prepare_token(h, 0, decays, reader);
    for (int64_t k = 0; k < rows; k++) {
        UNROLL for (int v = 0; v < DELTA_VECTORS; v++) {
            const vf state =
                counts[v] > 0 ? load_floats(h->past + k * width + column + v * LANES, counts[v]) : splat(0);
            store(tile + k * DELTA_COLUMNS + v * LANES, state);
            read[v] += state * reader[k];
        }
    }
    for (int64_t token = 0; token < s->tokens; token++) {
        const float *query = row_at(&s->query, h, token, h->group),
                    *key = row_at(&s->key, h, token, h->group);
        const float *value = row_at(&s->value, h, token, h->number) + column,
                    beta = *row_at(&s->beta, h, token, h->number);
        const float *decay = decays + token % 2 * padded;
        if (token + 1 < s->tokens)
            prepare_token(h, token + 1, decays + (token + 1) % 2 * padded, reader);
        vf written[DELTA_VECTORS], out[DELTA_VECTORS] = {0};
        UNROLL for (int v = 0; v < DELTA_VECTORS; v++) {
            written[v] =
                counts[v] > 0 ? (load_floats(value + v * LANES, counts[v]) - read[v]) * beta : splat(0);
            read[v] = splat(0);
        }
        for (int64_t k = 0; k < rows; k++) {
            vf state[DELTA_VECTORS];
            float *at = tile + k * DELTA_COLUMNS;
            UNROLL for (int v = 0; v < DELTA_VECTORS; v++) {
                state[v] = load(at + v * LANES) * decay[k] + written[v] * key[k];
                out[v] += state[v] * query[k];
                read[v] += state[v] * reader[k];
            }
            UNROLL for (int v = 0; v < DELTA_VECTORS; v++) store(at + v * LANES, state[v]);
        }
        float *to = row_at(&s->output, h, token, h->number) + column;
        UNROLL for (int v = 0; v < DELTA_VECTORS; v++) {
            if (counts[v] > 0)
                store_floats(to + v * LANES, out[v], counts[v]);
        }
    }
    for (int64_t k = 0; k < rows; k++) {
        UNROLL for (int v = 0; v < DELTA_VECTORS; v++) {
            if (counts[v] > 0)
                store_floats(h->present + k * width + column + v * LANES,
                             load(tile + k * DELTA_COLUMNS + v * LANES), counts[v]);
        }
    }
}

INLINE void scan_rows(const head *h, int64_t start, int64_t stop, int64_t first, const int rows) {
    const recur_step *s = h->step;
    const int64_t width = s->key_width, decay_width = s->decay_width;
    const float *from = (start ? h->present : h->past) + first * width;
    float *to = h->present + first * width;
    for (int64_t token = start; token < stop; token++, from = to) {
        const float *query = row_at(&s->query, h, token, h->group),
                    *key = row_at(&s->key, h, token, h->group);
        const float *value = row_at(&s->value, h, token, h->number) + first;
        const float *log_decay = row_at(&s->log_decay, h, token, h->number);
        vf sums[SCAN_ROWS] = {0}, written[SCAN_ROWS], kept = splat(0);
        UNROLL for (int r = 0; r < rows; r++) written[r] = splat(value[r]);
        for (int64_t k = 0, n = width; n > 0; k += LANES, n -= LANES) {
            if (k < decay_width)
                kept = decay_of(log_decay, decay_width, k);
            const vf keys = load_floats(key + k, n), queries = load_floats(query + k, n);
            UNROLL for (int r = 0; r < rows; r++) {
                const vf state = load_floats(from + r * width + k, n) * kept + keys * written[r];
                store_floats(to + r * width + k, state, n);
                sums[r] += state * queries;
            }
        }
        float four[4];
        sum_lanes4(four, sums[0], sums[1], sums[2], sums[3]);
        memcpy(row_at(&s->output, h, token, h->number) + first, four, rows * sizeof(float));
    }
}

/* The delta rule takes all tokens at once. */
static void run_head(const head *h, int64_t start, int64_t stop, float *scratch) {
    const recur_step *s = h->step;
    const int64_t width = s->value_width, bytes = width * s->key_width * sizeof(float);
    for (int64_t at = 0; !start && at < bytes; at += 64) /* in order, which the passes below do not keep */
        __builtin_prefetch((const char *)h->past + at, 0, 2);
    if (s->beta.data) {
        for (int64_t column = 0; column < width; column += DELTA_COLUMNS)
            delta_columns(h, column, scratch);
        return;
    }
    int64_t row = 0;
    for (; row + SCAN_ROWS <= width; row += SCAN_ROWS)
        scan_rows(h, start, stop, row, SCAN_ROWS);
    for (; row < width; row++)
        scan_rows(h, start, stop, row, 1);
}

INLINE bool is_narrow(const recur_step *s) { return !s->beta.data && s->value_width < SCAN_ROWS; }

static int64_t task_heads(const recur_step *s) {
    return MAX(TASK_WORK / (s->tokens * s->key_width * s->value_width), is_narrow(s) ? NARROW_HEADS : 1);
}

static int64_t recur_tasks(const void *step, int phase, int threads) {
    (void)phase, (void)threads;
    const recur_step *s = step;
    return ceil_div(s->batch * s->heads, task_heads(s));
}

static void recur_task(const void *step, int phase, int64_t task, worker *self) {
    (void)phase;
    const recur_step *s = step;
    const int64_t count = task_heads(s), size = s->key_width * s->value_width;
    const int64_t tokens = is_narrow(s) ? NARROW_TOKENS : s->tokens;
    for (int64_t start = 0; start < s->tokens; start += tokens) {
        for (int64_t i = task * count; i < MIN((task + 1) * count, s->batch * s->heads); i++) {
            const int64_t number = i % s->heads;
            const head h = {
                s, i / s->heads, number, number / s->group, s->past + i * size, s->present + i * size};
            run_head(&h, start, MIN(start + tokens, s->tokens), (float *)self->scratch);
        }
    }
}

static int64_t recur_scratch(const void *step) {
    return (DELTA_COLUMNS + 3) * round_up(((const recur_step *)step)->key_width, LANES) * sizeof(float);
}

const kernel RECUR_KERNEL = {sizeof(recur_step), 1, recur_tasks, recur_task, recur_scratch, NULL};
