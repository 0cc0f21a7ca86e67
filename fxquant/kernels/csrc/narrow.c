/* An unpacked panel times many rows, on x86 without VNNI. */
#include "unpacked.h"

#if NARROW_SUMS

/* What the compiler may count on. A run is as many inputs as have products that fit sums of 16 bits. */
typedef struct {
    int run;
    bool is_one_run, shifted;
} form;

INLINE void multiply_run(vi narrow[TILE_ROWS][2], const vu (*quads)[2], const int8_t *inputs, int64_t stride,
                         const int rows, const int run) {
    UNROLL for (int quad = 0; quad < run / 4; quad++) {
        const vu low = (vu)in_order((vi)quads[quad][0]), high = (vu)in_order((vi)quads[quad][1]);
        UNROLL for (int r = 0; r < rows; r++) {
            const vi x = splat_quad(inputs + r * stride + 4 * quad);
            if (!quad)
                narrow[r][0] = narrow[r][1] = splat_int(0);
            dot_add_narrow(narrow[r], low, high, x);
        }
    }
}

/* It prefetches two bytes for each input, from `ahead`. */
INLINE void multiply_tile(const unpacked_block *unpacked, int64_t depth, int64_t block, const coded_rows *in,
                          int64_t first, float *out, const char *ahead, const int rows, const form f) {
    const int64_t stride = in->stride, info_stride = in->rows;
    const int8_t *inputs = in->codes + first * stride, *end = inputs + depth;
    for (const block_info *info = in->blocks + first; inputs < end; info += info_stride) {
        vi narrow[TILE_ROWS][2], earlier[2 * TILE_ROWS], *sums = earlier;
        const vu(*quads)[2] = unpacked->quads;
        if (!f.is_one_run) {
            __asm__("" : "+r"(sums)); /* there are no registers for these */
            UNROLL for (int i = 0; i < 2 * rows; i++) sums[i] = splat_int(info[i / 2].start);
        }
        for (const int8_t *stop = MIN(inputs + block, end);;) {
            __builtin_prefetch(ahead, 0, 2);
            multiply_run(narrow, quads, inputs, stride, rows, f.run);
            ahead += 2 * f.run;
            inputs += f.run;
            quads += f.run / 4;
            if (f.is_one_run || inputs == stop)
                break;
            UNROLL for (int i = 0; i < 2 * rows; i++) sums[i] += widen_sums(narrow[i / 2][i % 2]);
            __asm__("" : "+r"(sums));
        }
        __asm__("" : "+r"(out)); /* as in matmul.c */
        UNROLL for (int r = 0; r < rows; r++) {
            const block_info row = info[r];
            UNROLL for (int h = 0; h < 2; h++) {
                float *to = out + r * PANEL + h * LANES;
                const vi sum =
                    widen_sums(narrow[r][h]) + (f.is_one_run ? splat_int(row.start) : sums[2 * r + h]);
                const vf total = multiply_add(to_float(sum), unpacked->scales[h] * row.scale, load(to));
                store(to, f.shifted ? multiply_add(unpacked->shifts[h], splat(row.total), total) : total);
            }
        }
        unpacked = (const unpacked_block *)quads;
    }
}

/* The tiles take turns at prefetching the next panel. */
INLINE void multiply_tiles(const weights *w, int64_t panel, int64_t block, const unpacked_block *unpacked,
                           const coded_rows *in, int64_t first, int64_t count, float *sums, const form f) {
    const int64_t depth = padded_depth(w), size = panel_bytes(w);
    const char *next_panel = w->data + (panel + 1) * size;
    int64_t r = 0;
    for (; r + TILE_ROWS <= count; r += TILE_ROWS) {
        const char *ahead = next_panel + MIN((first + r) / TILE_ROWS * 2 * depth, size);
        multiply_tile(unpacked, depth, block, in, first + r, sums + r * PANEL, ahead, TILE_ROWS, f);
    }
    for (; r < count; r++)
        multiply_tile(unpacked, depth, block, in, first + r, sums + r * PANEL, next_panel, 1, f);
}

void multiply_unpacked(const weights *w, int64_t panel, int64_t block, const unpacked_block *unpacked,
                       const coded_rows *inputs, int64_t first, int64_t count, float *sums) {
#define TILES(...) multiply_tiles(w, panel, block, unpacked, inputs, first, count, sums, (form){__VA_ARGS__})
#define RUNS(run, is_one_run)                                                                                \
    (w->shift == SHIFT_NONE ? TILES(run, is_one_run, false) : TILES(run, is_one_run, true))
    const int bits = level_bits(w->codes);
    memset(sums, 0, count * PANEL * sizeof(float));
    if (bits <= 4 && block % 32 == 0 && padded_depth(w) % 32 == 0)
        block == 32 ? RUNS(32, true) : RUNS(32, false);
    else if (bits <= 5)
        block == 16 ? RUNS(16, true) : RUNS(16, false);
    else
        RUNS(8, false);
}

#endif
