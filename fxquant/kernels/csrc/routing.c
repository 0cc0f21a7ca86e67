/* What surrounds a mixture's experts: scoring and choosing them, sorting tokens, and mixing the results. */
#include "kernels.h"

#define TASK_ELEMENTS 8192

INLINE int64_t task_rows(int64_t row_elements) { return MAX(TASK_ELEMENTS / MAX(row_elements, 1), 1); }

static void softmax(const float *in, float *out, int64_t width) {
    float top = -INFINITY;
    for (int64_t k = 0; k < width; k++)
        top = MAX(in[k], top);
    for (int64_t k = 0; k < width; k += LANES)
        store_floats(out + k, exponential(load_floats(in + k, width - k) - top), width - k);
    const float total = sum_floats(out, width);
    for (int64_t k = 0; k < width; k += LANES)
        store_floats(out + k, load_floats(out + k, width - k) / total, width - k);
}

/* NaN is the largest value, as in PyTorch. */
INLINE bool exceeds(float a, float b) { return !(a <= b) && b == b; }

/* Of equal values, the first wins. */
static void find_top(const float *in, int64_t width, int64_t count, float *values, int64_t *indices) {
    for (int64_t k = 0; k < width; k++) {
        if (k >= count && !exceeds(in[k], values[count - 1]))
            continue;
        int64_t at = MIN(k, count - 1);
        for (; at && exceeds(in[k], values[at - 1]); at--) {
            values[at] = values[at - 1];
            indices[at] = indices[at - 1];
        }
        values[at] = in[k];
        indices[at] = k;
    }
}

static int64_t reduce_tasks(const void *step, int phase, int threads) {
    (void)phase, (void)threads;
    const reduce_step *s = step;
    return ceil_div(s->rows, task_rows(s->width));
}

static void reduce_task(const void *step, int phase, int64_t task, worker *self) {
    (void)phase, (void)self;
    const reduce_step *s = step;
    const int64_t rows = task_rows(s->width);
    for (int64_t r = task * rows; r < MIN((task + 1) * rows, s->rows); r++) {
        const float *in = (const float *)s->input.data + r * s->input.strides[0];
        if (s->reduction == REDUCE_SUM)
            s->output[r] = sum_floats(in, s->width);
        else if (s->reduction == REDUCE_SOFTMAX)
            softmax(in, s->output + r * s->width, s->width);
        else
            find_top(in, s->width, s->count, s->output + r * s->count, s->indices + r * s->count);
    }
}

const kernel REDUCE_KERNEL = {sizeof(reduce_step), 1, reduce_tasks, reduce_task, NULL, NULL};

static int64_t route_tasks(const void *step, int phase, int threads) {
    (void)step, (void)phase, (void)threads;
    return 1;
}

/* A counting sort, in which each end starts as its expert's first place. */
static void route_task(const void *step, int phase, int64_t task, worker *self) {
    (void)phase, (void)task;
    const route_step *s = step;
    const int64_t last = s->experts - 1;
    memset(s->ends, 0, s->experts * sizeof(int32_t));
    for (int64_t i = 0; i < s->count; i++) {
        self->bad_index |= s->choices[i] < 0 || s->choices[i] > last;
        s->ends[MIN(MAX(s->choices[i], 0), last)]++;
    }
    for (int64_t expert = 0, start = 0; expert <= last; expert++) {
        const int64_t count = s->ends[expert];
        s->ends[expert] = start;
        start += count;
    }
    for (int64_t i = 0; i < s->count; i++) {
        const int64_t expert = MIN(MAX(s->choices[i], 0), last), place = s->ends[expert]++;
        s->sorted[place] = expert;
        s->order[place] = i;
        s->tokens[place] = i / s->per_token;
        s->places[i] = place;
    }
}

const kernel ROUTE_KERNEL = {sizeof(route_step), 1, route_tasks, route_task, NULL, NULL};

static int64_t mix_tasks(const void *step, int phase, int threads) {
    (void)phase, (void)threads;
    const mix_step *s = step;
    return ceil_div(s->tokens, task_rows(s->per_token * s->width));
}

static void mix_task(const void *step, int phase, int64_t task, worker *self) {
    (void)phase;
    const mix_step *s = step;
    const int64_t width = s->width, tokens = task_rows(s->per_token * width);
    for (int64_t token = task * tokens; token < MIN((task + 1) * tokens, s->tokens); token++) {
        float *out = memset(s->output + token * width, 0, width * sizeof(float));
        for (int64_t i = 0; i < s->per_token; i++) {
            const int64_t place = s->places[token * s->per_token + i];
            if (place < 0 || place >= s->tokens * s->per_token) {
                self->bad_index = true;
                continue;
            }
            const float *in = (const float *)s->input.data + place * s->input.strides[0];
            const float weight = ((const float *)s->weights.data)[token * s->weights.strides[0] + i];
            for (int64_t k = 0, n = width; n > 0; k += LANES, n -= LANES)
                store_floats(out + k, load_floats(out + k, n) + load_floats(in + k, n) * weight, n);
        }
    }
}

const kernel MIX_KERNEL = {sizeof(mix_step), 1, mix_tasks, mix_task, NULL, NULL};
