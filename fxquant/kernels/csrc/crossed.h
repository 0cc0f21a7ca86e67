/* Winograd's inner product, for 8-bit weights where they must be multiplied in 16 bits:
 *
 *   w0 x0 + w1 x1 = (w0 + x1) (w1 + x0) - w0 w1 - x0 x1
 *
 * This trades half of the multiplications for additions, which more of a core's units can do. The last two
 * terms belong to a column or to a row alone, so each is summed once. Sums may wrap around, and end exact. */
#pragma once
#include "kernels.h"
#include "weights.h"

/* With fewer rows or shorter blocks, widening the weights costs what it saves. */
#define LEAST_CROSSED_ROWS 24
#define LEAST_CROSSED_BLOCK 64

INLINE bool is_crossed(const linear_step *s) {
    return CROSSED_PRODUCTS && s->weight.codes == CODES_8 && s->block >= LEAST_CROSSED_BLOCK &&
           s->rows >= LEAST_CROSSED_ROWS;
}

/* A widened panel is a run of these. Pairs are the first and the second half of the panel. */
typedef struct {
    vu terms[2]; /* minus the sum of w0 w1 */
    vf scales[2], shifts[2];
    struct {
        vu even[2], odd[2];
    } quads[];
} wide_block;

INLINE int64_t widened_bytes(const weights *w, int64_t block) {
    return ceil_div(padded_depth(w), block) * sizeof(wide_block) + 2 * code_bytes(w, padded_depth(w));
}

/* These exist only with CROSSED_PRODUCTS. A caller tests that itself, for the call to vanish at -O0 too. */
void subtract_row_terms(const linear_step *s, const coded_rows *rows, int64_t count);
void widen_panel(const weights *w, int64_t panel, int64_t block, wide_block *out);
/* As multiply_codes, for rows whose terms were subtracted. */
void multiply_crossed(const weights *w, int64_t panel, int64_t block, const wide_block *widened,
                      const coded_rows *inputs, int64_t first, int64_t count, float *sums);
