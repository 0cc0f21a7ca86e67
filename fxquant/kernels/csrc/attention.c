/* RoPE, cache append and grouped-query attention as one step. */
#include "attention.h"
#include "rounding.h"

/* Decoding splits a head's keys between threads only when each gets this many. */
#define LEAST_SPLIT_KEYS 96
#define APPEND_TOKENS 32

enum phase { PHASE_APPEND, PHASE_ATTEND, PHASE_MERGE, PHASES };

static void turn(const attend_step *s, const float *x, int64_t batch, int64_t token, float scale,
                 float *out) {
    const int64_t half = s->rotary / 2;
    if (half) {
        const float *cos = (const float *)element_at(&s->cos, batch, 0, token);
        const float *sin = (const float *)element_at(&s->sin, batch, 0, token);
        for (int64_t k = 0; k < half; k += LANES) {
            int64_t n = half - k, far = half + k;
            vf a = load_floats(x + k, n), b = load_floats(x + far, n);
            vf first = a * load_floats(cos + k, n) - b * load_floats(sin + k, n);
            vf second = b * load_floats(cos + far, n) + a * load_floats(sin + far, n);
            store_floats(out + k, first * scale, n);
            store_floats(out + far, second * scale, n);
        }
    }
    for (int64_t k = s->rotary; k < s->width; k += LANES)
        store_floats(out + k, load_floats(x + k, s->width - k) * scale, s->width - k);
}

void load_query(const attend_step *s, int64_t batch, int64_t head, int64_t row, float *out) {
    int64_t token = row / s->group;
    const char *query = element_at(&s->query, batch, head * s->group + row % s->group, token);
    turn(s, (const float *)query, batch, token, s->scale, out);
}

sight find_sight(const attend_step *s, int64_t batch, int64_t head, int64_t row) {
    int64_t token = row / s->group, keys = s->past + s->fresh;
    sight seen = {0, s->causal ? MIN(token + 1, keys) : keys, s->mask_kind != MASK_FLOAT, NULL};
    if (s->mask_kind != MASK_NONE)
        seen.mask = element_at(&s->mask, batch, head * s->group + row % s->group, token) +
                    s->dropped * element_size(s->mask.type);
    if (s->mask_kind == MASK_BOOL) {
        const char *end = seen.mask + seen.stop, *open = memchr(seen.mask, 1, seen.stop);
        const char *close = open ? memchr(open, 0, end - open) : NULL;
        seen.first = open ? open - seen.mask : seen.stop;
        seen.plain = !close || !memchr(close, 1, end - close);
        if (close && seen.plain)
            seen.stop = close - seen.mask;
    }
    return seen;
}

static void store_row(const cache *c, char *row, const float *values, int64_t width) {
    const int64_t type = c->rows.type;
    codec grid = make_codec(&c->rows.grid);
    if (c->round.kind >= ROUND_SYMMETRIC) {
        grid = fit_span(&c->round, values, width);
        memcpy(row + width, &grid.scale, sizeof(float));
        if (c->round.kind == ROUND_ASYMMETRIC)
            memcpy(row + width + sizeof(float), &grid.zero, sizeof(float));
    }
    for (int64_t k = 0; k < width; k += LANES) {
        vf x = load_floats(values + k, width - k);
        x = type == TYPE_F16 ? clamp(x, -65504.0f, 65504.0f) : x / grid.scale;
        store_some(row + k * element_size(type), type, &grid, x, width - k);
    }
}

static void append(const attend_step *s, int64_t batch, int64_t head, int64_t first, int64_t stop,
                   float *turned) {
    for (int64_t token = first; token < stop; token++) {
        const float *value = (const float *)element_at(&s->value, batch, head, token);
        int64_t at = s->past + token;
        turn(s, (const float *)element_at(&s->key, batch, head, token), batch, token, 1, turned);
        store_row(&s->keys, element_at(&s->keys.rows, batch, head, at), turned, s->width);
        store_row(&s->values, element_at(&s->values.rows, batch, head, at), value, s->width);
    }
}

static bool has_few_queries(const attend_step *s) {
    return s->group * s->queries <= FEW_QUERIES && s->width % LANES == 0 &&
           s->keys.rows.type == s->values.rows.type && (!s->append || s->fresh <= FEW_QUERIES);
}

static int64_t key_splits(const attend_step *s, int threads) {
    int64_t heads = s->batch * s->kv_heads, splits = 1;
    int64_t most = MIN((s->past + s->fresh) / LEAST_SPLIT_KEYS, MAX_KEY_SPLITS);
    while (splits < most && heads * splits % threads && heads * splits < 4 * threads)
        splits++;
    return splits;
}

static void merge(const attend_step *s, int64_t batch, int64_t head, const float *results, int64_t splits) {
    const int64_t rows = s->group * s->queries, width = s->width, apart = rows * (width + 2);
    for (int64_t row = 0; row < rows; row++, results += width + 2) {
        float top = LEAST_SCORE, total = 0, shares[MAX_KEY_SPLITS];
        for (int64_t i = 0; i < splits; i++)
            top = MAX(top, results[i * apart + width]);
        for (int64_t i = 0; i < splits; i++) {
            shares[i] = exponential(splat(results[i * apart + width] - top))[0];
            total += shares[i] * results[i * apart + width + 1];
        }
        float *out = output_row(s, batch, head, row), inverse = total == 0 ? 0 : 1 / total;
        for (int64_t k = 0; k < width; k += LANES) {
            vf sum = splat(0);
            for (int64_t i = 0; i < splits; i++)
                sum += load(results + i * apart + k) * shares[i];
            store(out + k, sum * inverse);
        }
    }
}

static int64_t attend_tasks(const void *step, int phase, int threads) {
    const attend_step *s = step;
    int64_t heads = s->batch * s->kv_heads;
    if (has_few_queries(s)) {
        int64_t splits = key_splits(s, threads);
        return phase == PHASE_ATTEND ? heads * splits : phase == PHASE_MERGE && splits > 1 ? heads : 0;
    }
    if (phase == PHASE_APPEND)
        return s->append ? heads * ceil_div(s->fresh, APPEND_TOKENS) : 0;
    return phase == PHASE_ATTEND ? heads * ceil_div(s->group * s->queries, PANEL) : 0;
}

static void decode_task(const attend_step *s, int phase, int64_t task, worker *self) {
    const int64_t splits = key_splits(s, self->threads), keys = s->past + s->fresh;
    const int64_t unit = phase == PHASE_MERGE ? task : task / splits, split = task % splits;
    const int64_t batch = unit / s->kv_heads, head = unit % s->kv_heads;
    const int64_t result_floats = s->group * s->queries * (s->width + 2);
    float *results = s->partials + unit * splits * result_floats;
    if (phase == PHASE_ATTEND) {
        /* Only the last split reads the new keys, so it can append them with no phase between. */
        if (s->append && split == splits - 1)
            append(s, batch, head, 0, s->fresh, (float *)self->scratch);
        attend_few(s, batch, head, split * keys / splits, (split + 1) * keys / splits,
                   results + split * result_floats, self->scratch);
    }
    if (phase == PHASE_MERGE || splits == 1)
        merge(s, batch, head, results, splits);
}

static void attend_task(const void *step, int phase, int64_t task, worker *self) {
    const attend_step *s = step;
    if (has_few_queries(s))
        return decode_task(s, phase, task, self);
    int64_t parts = attend_tasks(s, phase, self->threads) / (s->batch * s->kv_heads);
    int64_t part = task % parts, head = task / parts % s->kv_heads;
    int64_t batch = task / parts / s->kv_heads;
    if (phase == PHASE_APPEND)
        append(s, batch, head, part * APPEND_TOKENS, MIN((part + 1) * APPEND_TOKENS, s->fresh),
               (float *)self->scratch);
    else
        attend_many(s, batch, head, part * PANEL, self->scratch);
}

static int64_t attend_scratch(const void *step) {
    return MAX(attend_few_scratch(step), attend_many_scratch(step));
}

const kernel ATTEND_KERNEL = {sizeof(attend_step), PHASES, attend_tasks, attend_task, attend_scratch, NULL};
