/* The product that unpacked.h describes. */
#include "unpacked.h"

#if NARROW_SUMS

INLINE void unpack_runs(const weights *w, int64_t panel, unpacked_run *out, const int64_t codes) {
    const char *stream = w->data + panel * panel_bytes(w), *header = stream;
    const int chunk_quads = chunk_depth(codes) / 4;
    for (int64_t k = 0, group_end = 0; k < padded_depth(w); k += RUN_DEPTH, out++) {
        if (k == group_end) {
            header = stream;
            stream += header_bytes(w);
            group_end += w->group;
        }
        UNROLL for (int h = 0; h < 2; h++) {
            UNROLL for (int quad = 0; quad < RUN_DEPTH / 4; quad++) {
                const char *chunk = stream + quad / chunk_quads * chunk_bytes(codes);
                out->quads[quad][h] = unpack_quad(chunk, quad % chunk_quads, h, codes);
            }
            out->scales[h] = load_scales(w, header, h);
            out->shifts[h] = load_shifts(w, header, h, out->scales[h]);
        }
        stream += RUN_DEPTH / chunk_depth(codes) * chunk_bytes(codes);
    }
}

void unpack_panel(const weights *shared, int64_t panel, unpacked_run *out) {
    const weights w = *shared; /* a private copy cannot alias the output */
    if (w.codes == CODES_2)
        unpack_runs(&w, panel, out, CODES_2);
    else if (w.codes == CODES_3)
        unpack_runs(&w, panel, out, CODES_3);
    else
        unpack_runs(&w, panel, out, CODES_4);
}

INLINE void multiply_run(vi narrow[TILE_ROWS][2], const unpacked_run *run, const int8_t *inputs, int64_t stride,
                         const int rows) {
    UNROLL for (int quad = 0; quad < RUN_DEPTH / 4; quad++) {
        const vu low = (vu)in_order((vi)run->quads[quad][0]), high = (vu)in_order((vi)run->quads[quad][1]);
        UNROLL for (int r = 0; r < rows; r++) {
            const vi x = splat_quad(inputs + r * stride + 4 * quad);
            narrow[r][0] = dot_add(quad ? narrow[r][0] : splat_int(0), low, x, 4);
            narrow[r][1] = dot_add(quad ? narrow[r][1] : splat_int(0), high, x, 4);
        }
    }
}

/* Tiles take turns at prefetching the next panel, from `ahead`: five of them cover it. */
INLINE void multiply_tile(const unpacked_run *run, int64_t depth, int64_t block, const coded_rows *in,
                          int64_t first, float *out, const char *ahead, const int rows, const bool shifted,
                          const bool is_one_run) {
    const int64_t stride = in->stride, info_stride = in->rows;
    const int8_t *inputs = in->codes + first * stride, *end = inputs + depth;
    for (const block_info *info = in->blocks + first; inputs < end; info += info_stride) {
        vi narrow[TILE_ROWS][2], earlier[TILE_ROWS][2], *sums = &earlier[0][0];
        if (!is_one_run) {
            __asm__("" : "+r"(sums)); /* there are no registers for these */
            UNROLL for (int i = 0; i < 2 * rows; i++) sums[i] = splat_int(info[i / 2].start);
        }
        for (const int8_t *stop = MIN(inputs + block, end);; run++) {
            __builtin_prefetch(ahead, 0, 2);
            ahead += 64;
            multiply_run(narrow, run, inputs, stride, rows);
            inputs += RUN_DEPTH;
            if (is_one_run || inputs == stop)
                break;
            UNROLL for (int i = 0; i < 2 * rows; i++) sums[i] += widen_sums(narrow[i / 2][i % 2]);
            __asm__("" : "+r"(sums));
        }
        __asm__("" : "+r"(out)); /* as in matmul.c */
        UNROLL for (int r = 0; r < rows; r++) {
            const block_info row = info[r];
            UNROLL for (int h = 0; h < 2; h++) {
                float *to = out + r * PANEL + h * LANES;
                const vi sum = widen_sums(narrow[r][h]) + (is_one_run ? splat_int(row.start) : sums[2 * r + h]);
                const vf total = to_float(sum) * (run->scales[h] * row.scale) + load(to);
                store(to, shifted ? total + run->shifts[h] * row.total : total);
            }
        }
        run++;
    }
}

INLINE void multiply_tiles(const weights *w, int64_t panel, int64_t block, const unpacked_run *runs,
                           const coded_rows *in, int64_t first, int64_t count, float *sums, const bool shifted,
                           const bool is_one_run) {
    const int64_t depth = padded_depth(w), size = panel_bytes(w), share = depth / RUN_DEPTH * 64;
    const char *next_panel = w->data + (panel + 1) * size;
    memset(sums, 0, count * PANEL * sizeof(float));
    int64_t r = 0;
    for (; r + TILE_ROWS <= count; r += TILE_ROWS) {
        const char *ahead = next_panel + MIN((first + r) / TILE_ROWS * share, size);
        multiply_tile(runs, depth, block, in, first + r, sums + r * PANEL, ahead, TILE_ROWS, shifted, is_one_run);
    }
    for (; r < count; r++)
        multiply_tile(runs, depth, block, in, first + r, sums + r * PANEL, next_panel, 1, shifted, is_one_run);
}

void multiply_unpacked(const weights *w, int64_t panel, int64_t block, const unpacked_run *runs,
                       const coded_rows *inputs, int64_t first, int64_t count, float *sums) {
    if (w->shift == SHIFT_NONE && block == RUN_DEPTH)
        multiply_tiles(w, panel, block, runs, inputs, first, count, sums, false, true);
    else if (block == RUN_DEPTH)
        multiply_tiles(w, panel, block, runs, inputs, first, count, sums, true, true);
    else if (w->shift == SHIFT_NONE)
        multiply_tiles(w, panel, block, runs, inputs, first, count, sums, false, false);
    else
        multiply_tiles(w, panel, block, runs, inputs, first, count, sums, true, false);
}

#endif
