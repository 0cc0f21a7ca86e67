/* The product that crossed.h describes. */
#include "crossed.h"

#if CROSSED_PRODUCTS

/* Over `count` bytes of a row's two planes. */
INLINE uint32_t row_term(const int8_t *even, const int8_t *odd, int64_t count) {
    vi sums = splat_int(0);
    int64_t k = 0;
    for (; k + (int64_t)sizeof(vi) <= count; k += sizeof(vi))
        sums += multiply_short_pairs((vi)load(even + k), (vi)load(odd + k));
    int32_t total = sum_ints(sums);
    for (; k < count; k += 2) /* a code is the first byte of its int16 */
        total += even[k] * odd[k];
    return total;
}

void subtract_row_terms(const linear_step *s, const coded_rows *rows, int64_t count) {
    const int64_t depth = padded_depth(&s->weight), block = s->block;
    for (int64_t r = 0; r < count; r++) {
        const int8_t *even = rows->codes + r * rows->stride, *odd = even + rows->stride / 2;
        block_info *info = rows->blocks + r;
        for (int64_t k = 0; k < depth; k += block, info += rows->rows)
            info->start = (uint32_t)info->start - row_term(even + k, odd + k, MIN(block, depth - k));
    }
}

void widen_panel(const weights *shared, int64_t panel, int64_t block, wide_block *out) {
    const weights w = *shared; /* a private copy cannot alias the output */
    cursor at = panel_start(&w, w.data + panel * panel_bytes(&w));
    const int64_t depth = padded_depth(&w);
    for (int64_t k = 0; k < depth; k += block) {
        enter(&w, &at, k);
        const int64_t quads = MIN(block, depth - k) / 4;
        vu terms[2] = {{0}, {0}};
        for (int64_t quad = 0; quad < quads; quad++, at.chunk += WORD_BYTES) {
            UNROLL for (int h = 0; h < 2; h++) {
                vu bytes = unpack_quad(at.chunk, 0, h, CODES_8);
                vu even = bytes & 0x00ff00ffu, odd = (vu)((shorts)bytes >> 8);
                terms[h] -= (vu)multiply_short_pairs((vi)even, (vi)odd);
                out->quads[quad].even[h] = even;
                out->quads[quad].odd[h] = odd;
            }
        }
        UNROLL for (int h = 0; h < 2; h++) {
            out->terms[h] = terms[h];
            out->scales[h] = load_scales(&w, at, h);
            out->shifts[h] = load_shifts(&w, at, h, out->scales[h]);
        }
        out = (wide_block *)(out->quads + quads);
    }
}

/* A tile needs every register, and GCC finds the way to that only if it is given whole. */
INLINE void add_crossed(vu sums[2], const vu even[2], const vu odd[2], const int8_t *even_inputs,
                        const int8_t *odd_inputs) {
    __asm__("vpbroadcastd %[x1], %%ymm12\n\t"
            "vpbroadcastd %[x0], %%ymm13\n\t"
            "vpaddw %[even0], %%ymm12, %%ymm14\n\t"
            "vpaddw %[odd0], %%ymm13, %%ymm15\n\t"
            "vpaddw %[even1], %%ymm12, %%ymm12\n\t"
            "vpaddw %[odd1], %%ymm13, %%ymm13\n\t"
            "vpmaddwd %%ymm15, %%ymm14, %%ymm14\n\t"
            "vpmaddwd %%ymm13, %%ymm12, %%ymm12\n\t"
            "vpaddd %%ymm14, %[sum0], %[sum0]\n\t"
            "vpaddd %%ymm12, %[sum1], %[sum1]"
            : [sum0] "+x"(sums[0]), [sum1] "+x"(sums[1])
            : [even0] "x"(even[0]), [even1] "x"(even[1]), [odd0] "x"(odd[0]), [odd1] "x"(odd[1]),
              [x0] "m"(*(const int8_t(*)[4])even_inputs), [x1] "m"(*(const int8_t(*)[4])odd_inputs)
            : "xmm12", "xmm13", "xmm14", "xmm15");
}

/* Tiles take turns at prefetching the next panel, from `ahead`: four of them cover it. */
INLINE void multiply_tile(const wide_block *wide, int64_t depth, int64_t block, const coded_rows *in,
                          int64_t first, float *out, const char *ahead, const int rows) {
    const int64_t stride = in->stride, odd_plane = stride / 2, info_stride = in->rows;
    const int8_t *inputs[TILE_ROWS];
    UNROLL for (int r = 0; r < rows; r++) inputs[r] = in->codes + (first + r) * stride;
    const block_info *info = in->blocks + first;
    for (int64_t k = 0; k < depth; k += block, info += info_stride) {
        vu sums[TILE_ROWS][2];
        UNROLL for (int r = 0; r < rows; r++) {
            UNROLL for (int h = 0; h < 2; h++) sums[r][h] = wide->terms[h] + (uint32_t)info[r].start;
        }
        const __typeof__(*wide->quads) *quad = wide->quads, *stop = quad + MIN(block, depth - k) / 4;
        do {
            __builtin_prefetch(ahead, 0, 2);
            ahead += chunk_bytes(CODES_8);
            UNROLL for (int at = 0; at < CHUNK; at += 4, quad++) {
                UNROLL for (int r = 0; r < rows; r++) {
                    add_crossed(sums[r], quad->even, quad->odd, inputs[r] + at, inputs[r] + odd_plane + at);
                }
            }
            UNROLL for (int r = 0; r < rows; r++) {
                inputs[r] += CHUNK;
                __asm__("" : "+r"(inputs[r])); /* or each address gets a variable of its own */
            }
        } while (quad < stop);
        __asm__("" : "+r"(out)); /* as in matmul.c */
        UNROLL for (int r = 0; r < rows; r++) {
            UNROLL for (int h = 0; h < 2; h++) {
                float *to = out + r * PANEL + h * LANES;
                vf total = multiply_add(to_float((vi)sums[r][h]), wide->scales[h] * info[r].scale, load(to));
                store(to, multiply_add(wide->shifts[h], splat(info[r].total), total));
            }
        }
        wide = (const wide_block *)stop;
    }
}

void multiply_crossed(const weights *w, int64_t panel, int64_t block, const wide_block *widened,
                      const coded_rows *inputs, int64_t first, int64_t count, float *sums) {
    const char *next_panel = w->data + (panel + 1) * panel_bytes(w);
    const int64_t depth = padded_depth(w);
    memset(sums, 0, count * PANEL * sizeof(float));
    int64_t r = 0;
    for (; r + TILE_ROWS <= count; r += TILE_ROWS) {
        const char *ahead = next_panel + r / TILE_ROWS % 4 * chunk_bytes(CODES_8) / 4;
        multiply_tile(widened, depth, block, inputs, first + r, sums + r * PANEL, ahead, TILE_ROWS);
    }
    for (; r < count; r++)
        multiply_tile(widened, depth, block, inputs, first + r, sums + r * PANEL, next_panel, 1);
}

#endif
