/* The packed layout of a weight matrix.
 *
 * Output columns are cut into panels of PANEL, and each panel is one sequential stream:
 *
 *   for each outer group, if any:  PANEL outer scales, PANEL outer shifts (if any), then its groups
 *   for each group:                PANEL scales, PANEL shifts (if any), then its chunks
 *   in each chunk:                 words; a word is two vectors, with four bytes for each column
 *
 * A "quad" is four consecutive inputs of one column, the unit that dot_add multiplies, and a chunk has four.
 * A word holds one quad of 8-bit codes, two of 4-bit codes or four of 2-bit codes, so that a shift and a mask
 * unpack one. Codes of 3, 5 and 6 bits keep their low 2 or 4 bits so, and their high bits follow: a word of
 * pairs, or one vector of single bits, in which the panel's second half has the high nibbles. */
#pragma once
#include "elements.h"

#define WORD_BYTES (4 * PANEL)

INLINE int stored_bits(int64_t codes) {
    if (codes <= CODES_IQ4)
        return codes == CODES_2 ? 2 : codes == CODES_3 ? 3 : 4;
    return codes == CODES_5 ? 5 : codes == CODES_6 ? 6 : 8;
}

INLINE int low_bits(int64_t codes) { return stored_bits(codes) == 8 ? 8 : stored_bits(codes) >= 4 ? 4 : 2; }

/* Whether unpack_quad yields values that fill a byte. */
INLINE bool is_wide(int64_t codes) { return codes == CODES_8 || codes == CODES_IQ4; }

/* The width of the unsigned values that unpack_quad yields. */
INLINE int level_bits(int64_t codes) {
    return codes == CODES_FP4 ? 5 : codes == CODES_7 ? 7 : is_wide(codes) ? 8 : stored_bits(codes);
}

INLINE int input_planes(int64_t codes) { return SPLIT_INPUTS && is_wide(codes) ? 2 : 1; }
INLINE int chunk_bytes(int64_t codes) { return CHUNK * stored_bits(codes) * PANEL / 8; }
INLINE int64_t padded_depth(const weights *w) { return round_up(w->depth, CHUNK); }
INLINE int64_t scale_bytes(const weights *w) { return 4 * PANEL >> w->scales; }

INLINE int64_t header_bytes(const weights *w) {
    const int64_t shift_size = w->shift == SHIFT_F32 ? 4 : w->shift == SHIFT_F16 ? 2 : w->shift != SHIFT_NONE;
    return scale_bytes(w) + PANEL * shift_size;
}

INLINE int64_t outer_bytes(const weights *w) { return PANEL * (w->shift == SHIFT_I8 ? 4 : 2); }

INLINE int64_t code_bytes(const weights *w, int64_t depth) {
    return depth * stored_bits(w->codes) * PANEL / 8;
}

/* Of the inputs before `k`, which starts a chunk, with the headers of every group that they reach into. */
INLINE int64_t bytes_before(const weights *w, int64_t k) {
    const int64_t outer = w->outer_group ? ceil_div(k, w->outer_group) * outer_bytes(w) : 0;
    return outer + ceil_div(k, w->group) * header_bytes(w) + code_bytes(w, k);
}

INLINE int64_t panel_bytes(const weights *w) {
    return w->codes == CODES_F32 ? w->depth * PANEL * (int64_t)sizeof(float)
                                 : bytes_before(w, padded_depth(w));
}

/* A place in a panel's stream, with the headers that hold there. */
typedef struct {
    const char *chunk, *header, *outer;
    int64_t group_end, outer_end;
} cursor;

INLINE cursor panel_start(const weights *w, const char *panel) {
    return (cursor){panel, panel, panel, 0, w->outer_group ? 0 : -1};
}

/* Steps over any headers before input `k`, which the cursor has reached. */
INLINE void enter(const weights *w, cursor *at, int64_t k) {
    if (k != at->group_end)
        return;
    if (k == at->outer_end) {
        at->outer = at->chunk;
        at->chunk += outer_bytes(w);
        at->outer_end += w->outer_group;
    }
    at->header = at->chunk;
    at->chunk += header_bytes(w);
    at->group_end += w->group;
}

/* The same place in a panel that lies so many bytes on. */
INLINE cursor beside(cursor at, int64_t bytes) {
    return (cursor){at.chunk + bytes, at.header + bytes, at.outer + bytes, at.group_end, at.outer_end};
}

/* E2M1 values, doubled so that they are integers and raised by 12 so that they are unsigned. */
static const uint8_t FP4_LEVELS[16] = {12, 13, 14, 15, 16, 18, 20, 24, 12, 11, 10, 9, 8, 6, 4, 0};
/* The levels of Dtype.iq4, raised by 127. */
static const uint8_t IQ4_LEVELS[16] = {0,   23,  44,  62,  78,  92,  105, 117,
                                       128, 140, 152, 165, 180, 196, 216, 240};

/* One quad of a chunk, a byte to a code, for the first or the second half of the panel. */
INLINE vu unpack_quad(const char *chunk, int quad, int half, int64_t codes) {
    const char *words = chunk + half * sizeof(vu);
    const int bits = low_bits(codes), extra = stored_bits(codes) - bits;
    const vu word = (vu)load(words + quad * bits / 8 * WORD_BYTES);
    const vu low = word >> (quad * bits % 8) & ((1u << bits) - 1) * 0x01010101u;
    if (codes == CODES_IQ4 || codes == CODES_FP4)
        return look_up(codes == CODES_IQ4 ? IQ4_LEVELS : FP4_LEVELS, low);
    if (!extra)
        return low;
    const vu high = (vu)load((extra == 1 ? chunk : words) + bits / 2 * WORD_BYTES);
    const int from = extra == 1 ? quad + 4 * half : 2 * quad;
    const vu moved = from < bits ? high << (bits - from) : high >> (from - bits);
    return low | (moved & (((1u << extra) - 1) << bits) * 0x01010101u);
}

INLINE vf load_scales(const weights *w, cursor at, int half) {
    if (w->scales == SCALES_F16)
        return load_half(at.header + half * 2 * LANES);
    if (w->scales == SCALES_F32)
        return load(at.header + half * 4 * LANES);
    return to_float(load_signed_bytes(at.header + half * LANES)) * load_half(at.outer + half * 2 * LANES);
}

INLINE vf load_shifts(const weights *w, cursor at, int half, vf scales) {
    const char *shifts = at.header + scale_bytes(w);
    switch (w->shift) {
    case SHIFT_ZERO_POINT:
        return ((float)w->center - to_float(load_bytes(shifts + half * LANES))) * scales;
    case SHIFT_I8:
        return to_float(load_signed_bytes(shifts + half * LANES)) *
               load_half(at.outer + (2 + half) * 2 * LANES);
    case SHIFT_F16:
        return load_half(shifts + half * 2 * LANES);
    case SHIFT_F32:
        return load(shifts + half * 4 * LANES);
    default:
        return splat(0);
    }
}

/* Inputs that are decoded at a time; whole chunks. */
#define SLAB 128

/* Writes the float values of inputs [start, start + SLAB) of a panel as [input][PANEL]. */
void decode_slab(const weights *w, int64_t panel, int64_t start, float *out);
