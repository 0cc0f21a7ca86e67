/* Codes of up to 4 bits times many rows, on x86 without VNNI.
 *
 * There a product keeps every vector unit busy, and unpacking the weights for each tile would take a sixth of
 * their time. So a panel is unpacked once, a byte to a code, for a whole block of rows. */
#pragma once
#include "kernels.h"
#include "weights.h"

#ifndef LEAST_UNPACKED_ROWS
#define LEAST_UNPACKED_ROWS 16
#endif
/* Inputs whose products fit sums of 16 bits. */
#define RUN_DEPTH 32

INLINE bool is_unpacked(const linear_step *s) {
    const bool is_whole = s->block && s->block % RUN_DEPTH == 0 && padded_depth(&s->weight) % RUN_DEPTH == 0;
    return NARROW_SUMS && s->weight.codes <= CODES_4 && is_whole && s->rows >= LEAST_UNPACKED_ROWS;
}

/* Pairs are the first and the second half of the panel. */
typedef struct {
    vu quads[RUN_DEPTH / 4][2];
    vf scales[2], shifts[2];
} unpacked_run;

INLINE int64_t unpacked_bytes(const weights *w) { return padded_depth(w) / RUN_DEPTH * sizeof(unpacked_run); }

/* These exist only with NARROW_SUMS. A caller tests that itself, for the call to vanish at -O0 too. */
void unpack_panel(const weights *w, int64_t panel, unpacked_run *out);
/* As multiply_codes. */
void multiply_unpacked(const weights *w, int64_t panel, int64_t block, const unpacked_run *runs,
                       const coded_rows *inputs, int64_t first, int64_t count, float *sums);
