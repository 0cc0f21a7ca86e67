/* What the attention kernels share: queries, RoPE, cache rows and masks.
 *
 * The query rows of a KV head are numbered token-major: row = token * group + head in the group. */
#pragma once
#include "kernels.h"

/* Keys that are scored before the softmax is brought up to date. */
#define KEY_BLOCK 64
/* The running maximum starts here, and not at -inf, so that a masked block yields no NaN. */
#define LEAST_SCORE -3.4028235e38f

INLINE char *element_at(const operand *o, int64_t batch, int64_t head, int64_t token) {
    int64_t offset = batch * o->strides[0] + head * o->strides[1] + token * o->strides[2];
    return o->data + offset * element_size(o->type);
}

/* The grid of one cache row; `fixed` is the cache's static one. */
INLINE codec row_codec(const cache *c, const char *row, int64_t width, codec fixed, int64_t type) {
    if (type >= TYPE_U8 && c->round.kind >= ROUND_SYMMETRIC) {
        memcpy(&fixed.scale, row + width, sizeof(float));
        if (c->round.kind == ROUND_ASYMMETRIC)
            memcpy(&fixed.zero, row + width + sizeof(float), sizeof(float));
    }
    return fixed;
}

/* Query row `row` of a KV head, turned by RoPE and multiplied by the softmax scale. */
void load_query(const attend_step *s, int64_t batch, int64_t head, int64_t row, float *out);

INLINE float *output_row(const attend_step *s, int64_t batch, int64_t head, int64_t row) {
    return (float *)element_at(&s->output, batch, head * s->group + row % s->group, row / s->group);
}

/* The keys that a query may see lie in [first, stop); `plain` says that it sees all of them as
 * they are, so that its mask need not be read again. */
typedef struct {
    int64_t first, stop;
    bool plain;
    const char *mask;
} sight;

sight find_sight(const attend_step *s, int64_t batch, int64_t head, int64_t row);

INLINE float mask_score(const attend_step *s, const sight *seen, int64_t key, float score) {
    if (key < seen->first || key >= seen->stop)
        return -INFINITY;
    if (seen->plain)
        return score;
    if (s->mask_kind == MASK_BOOL)
        return seen->mask[key] ? score : -INFINITY;
    return score + ((const float *)seen->mask)[key];
}

INLINE void cap_scores(const attend_step *s, float *scores, int64_t count) {
    const float cap = s->softcap;
    for (int64_t i = 0; cap && i < count; i += LANES)
        store(scores + i, hyperbolic_tangent(load(scores + i) / cap) * cap);
}

/* attend_many.c: up to PANEL query rows, one to a lane. */
void attend_many(const attend_step *s, int64_t batch, int64_t head, int64_t first, char *scratch);
int64_t attend_many_scratch(const attend_step *s);

/* attend_few.c: all of a head's few query rows against keys [first, stop). Each row's result is
 * `width` unnormalized values, then the softmax's maximum and its sum. */
void attend_few(const attend_step *s, int64_t batch, int64_t head, int64_t first, int64_t stop,
                float *results, char *scratch);
int64_t attend_few_scratch(const attend_step *s);
