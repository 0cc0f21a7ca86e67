/* Panels that are unpacked once, a byte to a code, for a whole block of rows.
 *
 * AMX can read no other form (amx.c). On x86 without VNNI a product keeps every vector unit busy, and
 * unpacking small codes for each tile would take a sixth of their time (narrow.c). */
#pragma once
#include "kernels.h"
#include "weights.h"

#define UNPACKS (NARROW_SUMS || FXQ_AMX)
#define LEAST_UNPACKED_ROWS 16

INLINE bool is_unpacked(const linear_step *s) {
    if (!UNPACKS || !s->block || s->rows < LEAST_UNPACKED_ROWS)
        return false;
    /* After shorter blocks, scaling AMX's sums would cost what it saves. */
    return FXQ_AMX ? (s->block | padded_depth(&s->weight)) % 32 == 0 : level_bits(s->weight.codes) <= 6;
}

/* An unpacked panel is a run of these. Pairs are the first and the second half of the panel. */
typedef struct {
    vf scales[2], shifts[2];
    vu quads[][2];
} unpacked_block;

INLINE int64_t unpacked_bytes(const weights *w, int64_t block) {
    return ceil_div(padded_depth(w), block) * sizeof(unpacked_block) + padded_depth(w) * PANEL;
}

/* These exist only with UNPACKS. A caller tests that itself, for the call to vanish at -O0 too. */
void unpack_panel(const weights *w, int64_t panel, int64_t block, unpacked_block *out);
/* As multiply_codes. */
void multiply_unpacked(const weights *w, int64_t panel, int64_t block, const unpacked_block *unpacked,
                       const coded_rows *inputs, int64_t first, int64_t count, float *sums);
