/* The packed layout of a weight matrix.
 *
 * Output columns are cut into panels of PANEL, and each panel is one sequential stream:
 *
 *   for each group:  PANEL scales, PANEL shifts (if any), then the group's chunks
 *   in each chunk:   words; a word is two vectors, with four bytes for each column
 *
 * A "quad" is four consecutive inputs of one column, the unit that dot_add multiplies. A word
 * holds one quad of 8-bit codes, two of 4-bit codes or four of 2-bit codes, so that a shift and a
 * mask unpack one. Three-bit codes are two 2-bit words and a word of high bits. */
#pragma once
#include "elements.h"

#define WORD_BYTES (4 * PANEL)

INLINE int stored_bits(int64_t codes) {
    return codes == CODES_2 ? 2 : codes == CODES_3 ? 3 : codes <= CODES_IQ4 ? 4 : 8;
}

/* Whether unpack_quad yields values that fill a byte. */
INLINE bool is_wide(int64_t codes) { return codes == CODES_8 || codes == CODES_IQ4; }
INLINE int input_planes(int64_t codes) { return SPLIT_INPUTS && is_wide(codes) ? 2 : 1; }
INLINE int chunk_depth(int64_t codes) { return codes == CODES_3 ? 32 : 16; }
INLINE int chunk_bytes(int64_t codes) { return chunk_depth(codes) * stored_bits(codes) * PANEL / 8; }
INLINE int64_t padded_depth(const weights *w) { return round_up(w->depth, chunk_depth(w->codes)); }
INLINE int64_t scale_bytes(const weights *w) { return PANEL * (w->half_scales ? 2 : 4); }

INLINE int64_t header_bytes(const weights *w) {
    return scale_bytes(w) + PANEL * (w->shift == SHIFT_F32 ? 4 : w->shift);
}

INLINE int64_t code_bytes(const weights *w, int64_t depth) {
    return depth * stored_bits(w->codes) * PANEL / 8;
}

INLINE int64_t panel_bytes(const weights *w) {
    if (w->codes == CODES_F32)
        return w->depth * PANEL * sizeof(float);
    return ceil_div(w->depth, w->group) * header_bytes(w) + code_bytes(w, padded_depth(w));
}

/* E2M1 values, doubled so that they are integers and raised by 12 so that they are unsigned. */
static const uint8_t FP4_LEVELS[16] = {12, 13, 14, 15, 16, 18, 20, 24, 12, 11, 10, 9, 8, 6, 4, 0};
/* The levels of Dtype.iq4, raised by 127. */
static const uint8_t IQ4_LEVELS[16] = {0, 23, 44, 62, 78, 92, 105, 117, 128, 140, 152, 165, 180, 196, 216, 240};

/* One quad of a chunk, a byte to a code, for the first or the second half of the panel. */
INLINE vu unpack_quad(const char *chunk, int quad, int half, int64_t codes) {
    const char *words = chunk + half * sizeof(vu);
    if (stored_bits(codes) == 8)
        return (vu)load(words + quad * WORD_BYTES);
    if (stored_bits(codes) == 4) {
        vu nibbles = (vu)load(words + quad / 2 * WORD_BYTES) >> (quad % 2 * 4) & 0x0f0f0f0fu;
        if (codes == CODES_IQ4)
            return look_up(IQ4_LEVELS, nibbles);
        return codes == CODES_FP4 ? look_up(FP4_LEVELS, nibbles) : nibbles;
    }
    vu low = (vu)load(words + quad / 4 * WORD_BYTES) >> (quad % 4 * 2) & 0x03030303u;
    if (codes == CODES_2)
        return low;
    vu high = (vu)load(words + 2 * WORD_BYTES);
    return low | ((quad < 2 ? high << (2 - quad) : high >> (quad - 2)) & 0x04040404u);
}

INLINE vf load_scales(const weights *w, const char *header, int half) {
    return w->half_scales ? load_half(header + half * 2 * LANES) : load(header + half * 4 * LANES);
}

INLINE vf load_shifts(const weights *w, const char *header, int half, vf scales) {
    const char *shifts = header + scale_bytes(w);
    switch (w->shift) {
    case SHIFT_ZERO_POINT:
        return ((float)w->center - to_float(load_bytes(shifts + half * LANES))) * scales;
    case SHIFT_F16:
        return load_half(shifts + half * 2 * LANES);
    case SHIFT_F32:
        return load(shifts + half * 4 * LANES);
    default:
        return splat(0);
    }
}

/* Inputs that are decoded at a time; a multiple of every chunk depth. */
#define SLAB 128

/* Writes the float values of inputs [start, start + SLAB) of a panel as [input][PANEL]. */
void decode_slab(const weights *w, int64_t panel, int64_t start, float *out);
