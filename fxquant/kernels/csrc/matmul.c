/* Register tiles: rows of inputs times one panel of weights. */
#include "kernels.h"
#include "weights.h"

/* A single row alternates between two sets of sums, to hide the multiplier's latency. */
INLINE int sum_sets(int rows) { return rows == 1 && !NARROW_SUMS ? 2 : rows; }

/* A single row is short of instructions, not of multipliers. Its second set of sums takes the high nibbles,
 * so where dot_add takes any byte they need no shift, and the sum is divided by 16 once instead. */
INLINE bool keeps_high_nibbles(int rows, int64_t codes) {
    return rows == 1 && codes == CODES_4 && !NARROW_SUMS && !WIDE_BIAS;
}

INLINE void multiply_chunks(vi sums[TILE_ROWS][2], const char *chunk, const int8_t *inputs, int64_t stride,
                            const int rows, const int64_t codes, const int count) {
    const int bits = level_bits(codes);
    const bool narrow = NARROW_SUMS && bits <= 5;
    vi partial[TILE_ROWS][2];
    UNROLL for (int r = 0; r < sum_sets(rows); r++) {
        UNROLL for (int h = 0; h < 2; h++) partial[r][h] = narrow ? splat_int(0) : sums[r][h];
    }
    UNROLL for (int quad = 0; quad < count * CHUNK / 4; quad++) {
        const char *own = chunk + quad / 4 * chunk_bytes(codes);
        vu low = unpack_quad(own, quad % 4, 0, codes), high = unpack_quad(own, quad % 4, 1, codes);
        if (keeps_high_nibbles(rows, codes) && quad % 2) {
            low = unpack_quad(chunk, quad / 2, 0, CODES_8) & 0xf0f0f0f0u;
            high = unpack_quad(chunk, quad / 2, 1, CODES_8) & 0xf0f0f0f0u;
        }
        UNROLL for (int plane = 0; plane < input_planes(codes); plane++) {
            UNROLL for (int r = 0; r < rows; r++) {
                vi x = splat_quad(inputs + r * stride + plane * (stride / 2) + 4 * quad);
                vi *set = partial[rows == 1 ? quad % sum_sets(1) : r];
                const bool split = input_planes(codes) == 2;
                set[0] = split ? dot_add_plane(set[0], low, x, plane) : dot_add(set[0], low, x, bits);
                set[1] = split ? dot_add_plane(set[1], high, x, plane) : dot_add(set[1], high, x, bits);
            }
        }
    }
    UNROLL for (int r = 0; r < sum_sets(rows); r++) {
        UNROLL for (int h = 0; h < 2; h++) {
            sums[r][h] = narrow ? sums[r][h] + widen_sums(partial[r][h]) : partial[r][h];
        }
    }
}

/* Between sums by row, and the squares of two rows and two columns that square_add gives; and back again. */
INLINE void swap_squares(vi sums[TILE_ROWS][2], const int rows) {
    UNROLL for (int i = 0; i < rows; i++) swap_corners(&sums[i / 2 * 2][i % 2], &sums[i / 2 * 2 + 1][i % 2]);
}

INLINE void multiply_squares(vi sums[TILE_ROWS][2], const char *chunk, const int8_t *inputs, int64_t stride,
                             const int rows, const int64_t codes) {
    vi x[TILE_ROWS];
    UNROLL for (int r = 0; r < rows; r++) x[r] = (vi)load(inputs + r * stride);
    UNROLL for (int r = 0; r < rows; r += 2) swap_corners(&x[r], &x[r + 1]);
    UNROLL for (int i = 0; i < 4; i++) {
        const int eight = i / 2, h = i % 2;
        const vu first = unpack_quad(chunk, 2 * eight, h, codes),
                 second = unpack_quad(chunk, 2 * eight + 1, h, codes);
        UNROLL for (int r = 0; r < rows; r++) {
            sums[r][h] =
                square_add(sums[r][h], first, second, r % 2, x[r / 2 * 2 + eight], level_bits(codes));
        }
    }
}

INLINE vi row_sum(vi sums[TILE_ROWS][2], int r, int h, const int rows, const int64_t codes) {
    if (sum_sets(rows) == rows)
        return sums[r][h];
    return sums[0][h] + (sums[1][h] >> (keeps_high_nibbles(rows, codes) ? 4 : 0));
}

INLINE void add_block(const weights *w, cursor at, vi sums[TILE_ROWS][2], const block_info *info, float *out,
                      const int rows, const int64_t codes, const bool shifted, const bool fresh) {
    UNROLL for (int h = 0; h < 2; h++) {
        vf scales = load_scales(w, at, h);
        vf shifts = shifted ? load_shifts(w, at, h, scales) : splat(0);
        UNROLL for (int r = 0; r < rows; r++) {
            float *to = out + r * PANEL + h * LANES;
            const vf sum = to_float(row_sum(sums, r, h, rows, codes));
            const vf total = multiply_add(sum, scales * info[r].scale, fresh ? splat(0) : load(to));
            store(to, shifted ? multiply_add(shifts, splat(info[r].total), total) : total);
        }
    }
}

/* A short tile is alone on its panel, and prefetches its own stream. Full tiles follow each other,
 * and take turns at prefetching the next panel so that the memory bus is never idle or flooded. */
INLINE void prefetch_chunk(const char *chunk, const int rows, const int64_t codes) {
    UNROLL for (int line = 0; line < chunk_bytes(codes); line += 64) {
        if (rows < TILE_ROWS)
            __builtin_prefetch(chunk + line);
        else if (4 * line < chunk_bytes(codes))
            __builtin_prefetch(chunk + line, 0, 2);
    }
}

/* The integer sums of `depth` inputs, which share their scales. */
INLINE void sum_block(vi sums[TILE_ROWS][2], const char *stream, const int8_t *inputs, int64_t stride,
                      const block_info *info, int64_t depth, int64_t ahead, const int rows,
                      const int64_t codes) {
    UNROLL for (int r = 0; r < sum_sets(rows); r++) {
        sums[r][0] = sums[r][1] = splat_int(r < rows ? info[r].start : 0);
    }
    int64_t k = 0;
    if (SQUARE_PRODUCTS && rows > 1) {
        swap_squares(sums, rows);
        for (; k < depth; k += CHUNK, stream += chunk_bytes(codes)) {
            prefetch_chunk(stream + ahead, rows, codes);
            multiply_squares(sums, stream, inputs + k, stride, rows, codes);
        }
        return swap_squares(sums, rows);
    }
    /* Sums in 16 bits have room for two chunks, and are then widened half as often. */
    const bool pairs = NARROW_SUMS && level_bits(codes) <= 4;
    for (; pairs && k + 2 * CHUNK <= depth; k += 2 * CHUNK) {
        prefetch_chunk(stream + ahead, rows, codes);
        prefetch_chunk(stream + ahead + chunk_bytes(codes), rows, codes);
        multiply_chunks(sums, stream, inputs + k, stride, rows, codes, 2);
        stream += 2 * chunk_bytes(codes);
    }
    for (bool more = !pairs || k < depth; more; more = k < depth) {
        prefetch_chunk(stream + ahead, rows, codes);
        multiply_chunks(sums, stream, inputs + k, stride, rows, codes, 1);
        stream += chunk_bytes(codes);
        k += CHUNK;
    }
}

INLINE void finish_block(const weights *w, cursor at, vi sums[TILE_ROWS][2], const block_info *info,
                         float *out, bool fresh, const int rows, const int64_t codes) {
    /* Left to itself, the compiler would mirror the output in registers that it does not have. */
    __asm__("" : "+r"(out));
    if (w->shift != SHIFT_NONE && fresh)
        add_block(w, at, sums, info, out, rows, codes, true, true);
    else if (w->shift != SHIFT_NONE)
        add_block(w, at, sums, info, out, rows, codes, true, false);
    else if (fresh)
        add_block(w, at, sums, info, out, rows, codes, false, true);
    else
        add_block(w, at, sums, info, out, rows, codes, false, false);
}

INLINE void multiply_tile(const weights *w, read_ahead streams, int64_t block, const coded_rows *in,
                          int64_t first, float *out, int64_t ahead, const int rows, const int64_t codes) {
    const int8_t *inputs = in->codes + first * in->stride;
    const int64_t depth = padded_depth(w), count = rows == TILE_ROWS / 2 ? streams.count : 1;
    const block_info *info = in->blocks + first;
    cursor at = panel_start(w, streams.first);
    for (int64_t k = 0; k < depth; k += block, info += in->rows) {
        enter(w, &at, k);
        const int64_t stop = MIN(k + block, depth);
        for (int64_t i = 0; i < count; i++) {
            const cursor own = beside(at, i * streams.apart);
            __builtin_prefetch(own.header + ahead);
            vi sums[TILE_ROWS][2];
            sum_block(sums, own.chunk, inputs + k, in->stride, info, stop - k, ahead, rows, codes);
            finish_block(w, own, sums, info, out + i * TILE_ROWS * PANEL, k == 0, rows, codes);
        }
        at.chunk += (uint64_t)(stop - k) / CHUNK * chunk_bytes(codes);
    }
}

/* One row and all the streams, as in decoding. Each block has `fixed` inputs, unless that is zero. A missing
 * stream repeats the last one. */
INLINE void multiply_row(const weights *w, read_ahead streams, int64_t block, const coded_rows *in,
                         int64_t row, float *out, const int64_t codes, const int64_t fixed,
                         const bool shifted) {
    const int8_t *inputs = in->codes + row * in->stride;
    const int64_t depth = padded_depth(w), ahead = STREAM_PREFETCH_BYTES;
    const block_info *info = in->blocks + row;
    cursor at = panel_start(w, streams.first);
    int64_t apart[STREAMS];
    float totals[STREAMS][PANEL] = {0}; /* these stay in registers */
    UNROLL for (int i = 0; i < STREAMS; i++) apart[i] = MIN(i, streams.count - 1) * streams.apart;
    for (int64_t k = 0; k < depth; k += block, info += in->rows) {
        enter(w, &at, k);
        const int64_t count = fixed ? fixed : MIN(block, depth - k);
        UNROLL for (int i = 0; i < STREAMS; i++) {
            vi sums[TILE_ROWS][2];
            const int8_t *x = inputs + k;
            __asm__("" : "+r"(x)); /* loading the inputs again is cheaper than spilling them */
            const cursor own = beside(at, apart[i]);
            __builtin_prefetch(own.header + ahead);
            sum_block(sums, own.chunk, x, in->stride, info, count, ahead, 1, codes);
            add_block(w, own, sums, info, totals[i], 1, codes, shifted, false);
        }
        at.chunk += (uint64_t)count / CHUNK * chunk_bytes(codes);
    }
    UNROLL for (int i = 0; i < 2 * STREAMS; i++) {
        store(out + i / 2 * TILE_ROWS * PANEL + i % 2 * LANES, load(totals[i / 2] + i % 2 * LANES));
    }
}

INLINE void dispatch_row(const weights *w, read_ahead streams, int64_t block, const coded_rows *in,
                         int64_t row, float *out, const int64_t codes) {
    /* The size of GGUF's groups for these codes. */
    const int64_t usual = codes == CODES_2 || codes == CODES_3 || codes == CODES_6 ? 16 : 32;
    const bool is_usual = block == usual && padded_depth(w) % usual == 0;
    if (is_usual && w->shift == SHIFT_NONE)
        multiply_row(w, streams, usual, in, row, out, codes, usual, false);
    else if (is_usual)
        multiply_row(w, streams, usual, in, row, out, codes, usual, true);
    else if (w->shift == SHIFT_NONE)
        multiply_row(w, streams, block, in, row, out, codes, 0, false);
    else
        multiply_row(w, streams, block, in, row, out, codes, 0, true);
}

INLINE void multiply_tiles(const weights *shared, panel_set panels, int64_t block, const coded_rows *given,
                           int64_t first, int64_t count, float *out, const int64_t codes) {
    const weights w = *shared; /* private copies cannot alias the output */
    const coded_rows in = *given;
    const int64_t size = panel_bytes(&w), ahead = panels.count > 1 ? STREAM_PREFETCH_BYTES : PREFETCH_BYTES;
    const read_ahead streams = {w.data + panels.first * size, panels.apart * size, panels.count};
    for (int64_t row = first, stop = first + count; row < stop;) {
        float *to = out + (row - first) * PANEL;
        if (stop - row >= TILE_ROWS) {
            int64_t turn = row / TILE_ROWS % 4 * chunk_bytes(codes) / 4;
            multiply_tile(&w, streams, block, &in, row, to, size + turn, TILE_ROWS, codes);
            row += TILE_ROWS;
        } else if (stop - row >= TILE_ROWS / 2) {
            multiply_tile(&w, streams, block, &in, row, to, ahead, TILE_ROWS / 2, codes);
            row += TILE_ROWS / 2;
        } else if (streams.count > 1) {
            dispatch_row(&w, streams, block, &in, row, to, codes);
            row += 1;
        } else {
            multiply_tile(&w, streams, block, &in, row, to, ahead, 1, codes);
            row += 1;
        }
    }
}

/* One function for each kind of code, so that each gets its own register allocation. */
#define MULTIPLIER(name, codes)                                                                              \
    static void name(const weights *w, panel_set panels, int64_t block, const coded_rows *in, int64_t first, \
                     int64_t count, float *out) {                                                            \
        multiply_tiles(w, panels, block, in, first, count, out, codes);                                      \
    }

MULTIPLIER(multiply_2, CODES_2)
MULTIPLIER(multiply_3, CODES_3)
MULTIPLIER(multiply_4, CODES_4)
MULTIPLIER(multiply_fp4, CODES_FP4)
MULTIPLIER(multiply_iq4, CODES_IQ4)
MULTIPLIER(multiply_5, CODES_5)
MULTIPLIER(multiply_6, CODES_6)
MULTIPLIER(multiply_7, CODES_7)
MULTIPLIER(multiply_8, CODES_8)

void multiply_codes(const weights *w, panel_set panels, int64_t block, const coded_rows *inputs,
                    int64_t first, int64_t count, float *sums) {
    static __typeof__(multiply_codes) *const by_codes[] = {
        [CODES_2] = multiply_2,     [CODES_3] = multiply_3, [CODES_4] = multiply_4,
        [CODES_FP4] = multiply_fp4, [CODES_7] = multiply_7, [CODES_8] = multiply_8,
        [CODES_IQ4] = multiply_iq4, [CODES_5] = multiply_5, [CODES_6] = multiply_6,
    };
    by_codes[w->codes](w, panels, block, inputs, first, count, sums);
}

INLINE void float_tile(const float *left, int64_t row_stride, int64_t depth_stride, const float *right,
                       int64_t depth, float *out, bool accumulate, const int rows) {
    const int ways = rows == 1 ? 4 : 1; /* independent sums for each row, to hide latency */
    vf sums[TILE_ROWS][2];
    UNROLL for (int r = 0; r < rows * ways; r++) {
        UNROLL for (int h = 0; h < 2; h++) {
            sums[r][h] = accumulate && r < rows ? load(out + r * PANEL + h * LANES) : splat(0);
        }
    }
    int64_t k = 0;
    for (; k + ways <= depth; k += ways) {
        UNROLL for (int r = 0; r < rows * ways; r++) {
            int64_t at = k + r / rows;
            float x = left[r % rows * row_stride + at * depth_stride];
            sums[r][0] += load(right + at * PANEL) * x;
            sums[r][1] += load(right + at * PANEL + LANES) * x;
        }
    }
    UNROLL for (int h = 0; h < 2; h++) {
        if (rows == 1) {
            sums[0][h] += sums[1][h] + (sums[2][h] + sums[3][h]);
            for (int64_t at = k; at < depth; at++)
                sums[0][h] += load(right + at * PANEL + h * LANES) * left[at * depth_stride];
        }
        UNROLL for (int r = 0; r < rows; r++) store(out + r * PANEL + h * LANES, sums[r][h]);
    }
}

/* sums[row] (+)= sum over k of left[row * row_stride + k * depth_stride] * right[k]. */
void multiply_floats(const float *left, int64_t row_stride, int64_t depth_stride, int64_t rows,
                     const float *right, int64_t depth, float *sums, bool accumulate) {
    int64_t row = 0;
    for (; row + TILE_ROWS <= rows; row += TILE_ROWS)
        float_tile(left + row * row_stride, row_stride, depth_stride, right, depth, sums + row * PANEL,
                   accumulate, TILE_ROWS);
    for (; row < rows; row++)
        float_tile(left + row * row_stride, row_stride, depth_stride, right, depth, sums + row * PANEL,
                   accumulate, 1);
}
