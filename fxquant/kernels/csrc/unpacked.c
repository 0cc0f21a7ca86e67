/* Unpacks a panel, as unpacked.h describes. */
#include "unpacked.h"

#if UNPACKS

INLINE void unpack_blocks(const weights *w, int64_t panel, int64_t block, unpacked_block *out,
                          const int64_t codes) {
    cursor at = panel_start(w, w->data + panel * panel_bytes(w));
    for (int64_t k = 0, depth = padded_depth(w); k < depth;) {
        enter(w, &at, k);
        UNROLL for (int h = 0; h < 2; h++) {
            out->scales[h] = load_scales(w, at, h);
            out->shifts[h] = load_shifts(w, at, h, out->scales[h]);
        }
        vu(*quads)[2] = out->quads;
        for (const int64_t stop = MIN(k + block, depth); k < stop; k += CHUNK, quads += CHUNK / 4) {
            UNROLL for (int i = 0; i < CHUNK / 2; i++) {
                quads[i / 2][i % 2] = unpack_quad(at.chunk, i / 2, i % 2, codes);
            }
            at.chunk += chunk_bytes(codes);
        }
        out = (unpacked_block *)quads;
    }
}

void unpack_panel(const weights *shared, int64_t panel, int64_t block, unpacked_block *out) {
    const weights w = *shared; /* a private copy cannot alias the output */
    switch (w.codes) {
    case CODES_2:
        return unpack_blocks(&w, panel, block, out, CODES_2);
    case CODES_3:
        return unpack_blocks(&w, panel, block, out, CODES_3);
    case CODES_4:
        return unpack_blocks(&w, panel, block, out, CODES_4);
    case CODES_FP4:
        return unpack_blocks(&w, panel, block, out, CODES_FP4);
    case CODES_5:
        return unpack_blocks(&w, panel, block, out, CODES_5);
    case CODES_6:
        return unpack_blocks(&w, panel, block, out, CODES_6);
    case CODES_IQ4:
        return unpack_blocks(&w, panel, block, out, CODES_IQ4);
    default:
        return unpack_blocks(&w, panel, block, out, CODES_8);
    }
}

#endif
