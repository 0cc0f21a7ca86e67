/* The product that small_inputs.h describes. A column has two sums: of the first two inputs of each quad,
 * and of the last two. */
#include "small_inputs.h"

#if SMALL_INPUTS

#define LONGEST_RUN (8 * CHUNK)

/* The most that the magnitudes of a sum's inputs may add up to. */
INLINE int input_budget(const weights *w) {
    return INT16_MAX / MAX(w->center, (1 << level_bits(w->codes)) - 1 - w->center);
}

/* Any value gives the right sums, if the weights' own can be read back from their floats. */
INLINE int zero_of(const weights *w, const coded_rows *in, int64_t r) {
    const float zero = -in->offsets[r] / in->blocks[r].scale;
    return w->sums && w->shift == SHIFT_NONE && fabsf(zero) <= 256 ? MIN(MAX(lrintf(zero), -128), 127) : 0;
}

INLINE __m256i first_bytes(int64_t count) {
    static const int8_t mask[64] = {[0 ... 31] = -1};
    return (__m256i)load(mask + 32 - MIN(count, 32));
}

/* By the mean magnitude in some of the rows. A longer run saves less, so it must have fewer outliers. */
static int64_t choose_run(const weights *w, const coded_rows *in, int64_t count) {
    const __m256i flip = _mm256_set1_epi8(-128);
    __m256i total = _mm256_setzero_si256();
    int64_t values = 0;
    for (int64_t r = 0; r < count; r += 5, values += w->depth) {
        const __m256i zero = _mm256_set1_epi8(zero_of(w, in, r)) ^ flip;
        for (int64_t k = 0; k < w->depth; k += 32) {
            const __m256i codes = (__m256i)load(in->codes + r * in->stride + k) ^ flip;
            total += _mm256_sad_epu8(_mm256_blendv_epi8(zero, codes, first_bytes(w->depth - k)), zero);
        }
    }
    const float share = (float)(total[0] + total[1] + total[2] + total[3]) / values / 2 / input_budget(w);
    int64_t run = LONGEST_RUN;
    while (run > CHUNK && share * run > 0.6f)
        run /= 2;
    return share * run > 0.75f ? 0 : run;
}

/* Stands for the magnitude of a pair that cannot be multiplied as bytes. It is past every budget. */
#define UNFIT 512

typedef struct {
    __m256i sizes, codes;
} pair_sums;

/* `sizes` gets the magnitudes of each pair. */
INLINE void center_vector(__m256i raw, __m256i zeros, bool is_wide, int8_t *out, int16_t *sizes,
                          pair_sums *all) {
    const __m256i ones = _mm256_set1_epi8(1);
    const __m256i small = _mm256_subs_epi8(raw, zeros), pairs = _mm256_maddubs_epi16(ones, small);
    __m256i fits = _mm256_cmpeq_epi16(small, _mm256_sub_epi8(raw, zeros));
    if (is_wide) /* or a pair of products would saturate */
        fits &= _mm256_cmpgt_epi16(_mm256_set1_epi16(129), _mm256_abs_epi16(pairs));
    const __m256i size =
        _mm256_maddubs_epi16(_mm256_abs_epi8(small), ones) | (~fits & _mm256_set1_epi16(UNFIT));
    store(out, (vf)small);
    store(sizes, (vf)size);
    *all = (pair_sums){_mm256_add_epi16(all->sizes, size), _mm256_add_epi16(all->codes, pairs)};
}

/* Writes `count` codes less their zero point, and zeros up to a whole vector. The result has the two totals
 * of their magnitudes, and then of the codes. */
INLINE __m128i center_run(const int8_t *codes, int64_t count, __m256i zeros, bool is_wide, int8_t *out,
                          int16_t *sizes) {
    pair_sums all = {{0}, {0}};
    int64_t k = 0;
    for (; k + 32 <= count; k += 32)
        center_vector((__m256i)load(codes + k), zeros, is_wide, out + k, sizes + k / 2, &all);
    if (k < count) {
        const __m256i raw = _mm256_blendv_epi8(zeros, (__m256i)load(codes + k), first_bytes(count - k));
        center_vector(raw, zeros, is_wide, out + k, sizes + k / 2, &all);
    }
    const __m256i four = _mm256_add_epi16(_mm256_unpacklo_epi32(all.sizes, all.codes),
                                          _mm256_unpackhi_epi32(all.sizes, all.codes));
    const __m128i two = _mm_add_epi16(_mm256_castsi256_si128(four), _mm256_extracti128_si256(four, 1));
    return _mm_add_epi16(two, _mm_unpackhi_epi64(two, two));
}

/* Of a run's quads, the one with the largest pair in sum `half`. Each key is a magnitude above an index. */
INLINE int largest_quad(const int16_t *sizes, int64_t count, int half) {
    const __m256i own = _mm256_set1_epi32(0xffffu << 16 * half);
    __m256i best = _mm256_setzero_si256(),
            quads = _mm256_setr_epi16(0, 0, 1, 1, 2, 2, 3, 3, 4, 4, 5, 5, 6, 6, 7, 7);
    for (int64_t k = 0; k < count; k += 32, quads = _mm256_add_epi16(quads, _mm256_set1_epi16(8)))
        best = _mm256_max_epu16(best, _mm256_slli_epi16((__m256i)load(sizes + k / 2), 5) | quads);
    best = ~(best & own);
    const __m128i least = _mm_min_epu16(_mm256_castsi256_si128(best), _mm256_extracti128_si256(best, 1));
    return ~_mm_cvtsi128_si32(_mm_minpos_epu16(least)) & 31;
}

/* Returns the number of outliers so far, or -1 if they are too many. */
INLINE int64_t split_row(const weights *w, const coded_rows *in, int64_t r, const small_rows *to,
                         int64_t found, int64_t most, int64_t run, int budget, const bool is_wide) {
    const int8_t *codes = in->codes + r * in->stride;
    int8_t *out = to->codes + r * to->stride;
    const int zero = zero_of(w, in, r), center = w->center;
    const int64_t depth = w->depth, row_count = in->rows;
    uint32_t *start = to->starts + r;
    to->rows[r] = (small_row){zero, 0, found};
    for (int64_t k = 0; k < depth; k += run, start += row_count) {
        const int64_t count = MIN(run, depth - k);
        int16_t sizes[LONGEST_RUN / 2];
        __m128i totals = center_run(codes + k, count, _mm256_set1_epi8(zero), is_wide, out + k, sizes);
        for (int over; (over = _mm_movemask_epi8(_mm_cmpgt_epi16(totals, _mm_set1_epi16(budget))) & 15);) {
            if (found == most)
                return -1;
            const int quad = largest_quad(sizes, count, !(over & 1));
            const int64_t at = k + 4 * quad;
            int16_t x[4];
            UNROLL for (int i = 0; i < 4; i++) x[i] = at + i < depth ? codes[at + i] - zero : 0;
            to->outliers[found++] = (outlier){r, at / 4, {x[0], x[2]}, {x[1], x[3]}};
            to->rows[r].start -= center * (x[0] + x[1] + x[2] + x[3]);
            totals = _mm_sub_epi16(totals,
                                   _mm_setr_epi16(sizes[2 * quad], sizes[2 * quad + 1], out[at] + out[at + 1],
                                                  out[at + 2] + out[at + 3], 0, 0, 0, 0));
            memset(sizes + 2 * quad, 0, 4);
            memset(out + at, 0, 4);
        }
        *start = _mm_extract_epi32(_mm_mullo_epi16(totals, _mm_set1_epi16(-center)), 1);
    }
    return found;
}

void split_outliers(const linear_step *s, const coded_rows *inputs, int64_t count, const small_rows *to) {
    const weights w = s->weight; /* a private copy cannot alias the output */
    const int64_t run = count < LEAST_SMALL_ROWS ? 0 : choose_run(&w, inputs, count);
    const int64_t most = most_outliers(&w, count);
    const int budget = input_budget(&w);
    int64_t found = 0;
    for (int64_t r = 0; run && r < count && found >= 0; r++) {
        found = is_wide(w.codes) ? split_row(&w, inputs, r, to, found, most, run, budget, true)
                                 : split_row(&w, inputs, r, to, found, most, run, budget, false);
    }
    to->rows[count].first_outlier = found;
    *to->run = found < 0 ? 0 : run;
}

/* Tiles take turns at prefetching the next panel, from `ahead`: four of them cover it. */
INLINE void multiply_tile(const char *chunk, int64_t depth, const small_rows *in, int64_t row_count,
                          int64_t first, float *out, const char *ahead, const int rows) {
    const int64_t stride = in->stride, run = *in->run;
    const int8_t *inputs = in->codes + first * stride, *end = inputs + depth;
    for (const uint32_t *start = in->starts + first; inputs < end; start += row_count) {
        vi narrow[TILE_ROWS][2];
        UNROLL for (int r = 0; r < rows; r++) narrow[r][0] = narrow[r][1] = splat_int(start[r]);
        const int8_t *stop = MIN(inputs + run, end);
        do {
            __builtin_prefetch(ahead, 0, 2);
            UNROLL for (int quad = 0; quad < CHUNK / 4; quad++) {
                const vu low = (vu)in_order((vi)unpack_quad(chunk, quad, 0, CODES_8));
                const vu high = (vu)in_order((vi)unpack_quad(chunk, quad, 1, CODES_8));
                UNROLL for (int r = 0; r < rows; r++) {
                    dot_add_narrow(narrow[r], low, high, splat_quad(inputs + r * stride + 4 * quad));
                }
            }
            ahead += chunk_bytes(CODES_8);
            chunk += chunk_bytes(CODES_8);
            inputs += CHUNK;
            __asm__(""
                    : "+r"(inputs), "+r"(chunk), "+r"(ahead)); /* or each is worked out again after the run */
        } while (inputs < stop);
        __asm__("" : "+r"(out)); /* as in matmul.c */
        UNROLL for (int i = 0; i < 2 * rows; i++) {
            store(out + i * LANES, (vf)((vu)load(out + i * LANES) + (vu)widen_sums(narrow[i / 2][i % 2])));
        }
    }
}

INLINE void add_outliers(const char *chunk, const outlier *one, const outlier *end, int64_t first,
                         float *sums) {
    for (; one < end; one++) {
        const vi even = splat_quad((const int8_t *)one->even), odd = splat_quad((const int8_t *)one->odd);
        UNROLL for (int h = 0; h < 2; h++) {
            float *to = sums + (one->row - first) * PANEL + h * LANES;
            const vu codes = unpack_quad(chunk + (int64_t)one->quad * WORD_BYTES, 0, h, CODES_8);
            store(to, (vf)dot_add_plane(dot_add_plane((vi)load(to), codes, even, 0), codes, odd, 1));
        }
    }
}

/* Until the last step, `sums` holds integers. */
void multiply_small(const weights *shared, int64_t panel, const coded_rows *inputs, const small_rows *given,
                    int64_t first, int64_t count, float *sums) {
    const weights w = *shared; /* private copies cannot alias the output */
    const small_rows in = *given;
    const int64_t depth = padded_depth(&w), size = panel_bytes(&w), row_count = inputs->rows;
    cursor at = panel_start(&w, w.data + panel * size);
    enter(&w, &at, 0);
    vf scales[2], shifts[2];
    vi columns[2];
    UNROLL for (int h = 0; h < 2; h++) {
        scales[h] = load_scales(&w, at, h);
        shifts[h] = load_shifts(&w, at, h, scales[h]);
        /* A block's codes sum to at most 2^22, which two roundings leave whole. */
        columns[h] =
            w.sums ? nearest_int(load(w.sums + panel * PANEL + h * LANES) / scales[h]) : splat_int(0);
    }
    for (int64_t r = 0; r < count; r++) {
        const small_row row = in.rows[first + r];
        UNROLL for (int h = 0; h < 2; h++) {
            store(sums + r * PANEL + h * LANES, (vf)((vu)columns[h] * row.zero + row.start));
        }
    }
    int64_t r = 0;
    for (; r + TILE_ROWS <= count; r += TILE_ROWS) {
        const char *ahead = at.chunk + size + r / TILE_ROWS % 4 * chunk_bytes(CODES_8) / 4;
        multiply_tile(at.chunk, depth, &in, row_count, first + r, sums + r * PANEL, ahead, TILE_ROWS);
    }
    for (; r < count; r++)
        multiply_tile(at.chunk, depth, &in, row_count, first + r, sums + r * PANEL, at.chunk, 1);
    add_outliers(at.chunk, in.outliers + in.rows[first].first_outlier,
                 in.outliers + in.rows[first + count].first_outlier, first, sums);
    const block_info *info = inputs->blocks + first;
    for (r = 0; r < count; r++) {
        UNROLL for (int h = 0; h < 2; h++) {
            float *to = sums + r * PANEL + h * LANES;
            const vf total = multiply_add(to_float((vi)load(to)), scales[h] * info[r].scale, splat(0));
            store(to, w.shift == SHIFT_NONE ? total : multiply_add(shifts[h], splat(info[r].total), total));
        }
    }
}

#endif
