/* Getting input rows ready for a matrix product: rounding and image patches. */
#include "kernels.h"
#include "rounding.h"
#include "weights.h"

INLINE block_info describe_block(const weights *w, float scale, int32_t sum) {
    int64_t center = w->center - (is_wide(w->codes) ? WIDE_BIAS : 0);
    return (block_info){scale, (int32_t)(-center * sum), scale * sum};
}

/* Unsigned codes are held less 128, as the kernels take signed inputs. */
INLINE int32_t signed_shift(const coding *grid) { return grid->high > 127 ? 128 : 0; }

/* Past these, a square leaves the range of a float, or a product of scales may. */
#define LEAST_NOISE 0x1p-100f
#define MOST_SCALE 0x1p64f

INLINE void round_row(const linear_step *s, const float *values, const coded_rows *to, int64_t r,
                      const bool is_measured) {
    const rounder round = s->round;
    const int64_t depth = padded_depth(&s->weight), block = s->block;
    /* The levels of a small float are whole multiples of its least step. */
    const float unit = round.relative_step ? round.least_binade * round.relative_step : 1;
    int8_t *codes = to->codes + r * to->stride;
    block_info *info = to->blocks + r;
    codec grid = make_codec(&round.grid);
    int32_t zero = 0;
    const char *reach = s->reach.inputs;
    vf noise = splat(0);
    bool is_usable = true;
    for (int64_t k = 0, span_end = 0; k < depth; info += to->rows) {
        if (k == span_end) {
            if (round.kind != ROUND_STATIC)
                grid = fit_span(&round, values + k, MIN(round.span, depth - k));
            zero = (int32_t)grid.zero - signed_shift(&round.grid);
            span_end += round.span;
            is_usable &= grid.scale < MOST_SCALE;
        }
        vi sum = splat_int(0);
        for (int64_t stop = MIN(k + block, depth); k < stop; k += LANES) {
            vf x = load(values + k) / grid.scale;
            vi code;
            if (is_measured) { /* a symmetric int8 grid that covers its values */
                code = nearest_int(x);
                vf error = (x - to_float(code)) * load_whole(reach + 2 * k, TYPE_BF16, grid) * grid.scale;
                noise += error * error;
            } else {
                x = clamp(without_nan(x), grid.low, grid.high);
                code = nearest_int(round.relative_step ? nearest_level(&round, x) / unit : x) + zero;
            }
            store_bytes(codes + k, code);
            sum += code;
        }
        /* Padding meets no real weight, and must not count. */
        int32_t total = sum_ints(sum);
        for (int64_t pad = s->weight.depth; k == depth && pad < depth; pad++) {
            total -= codes[pad];
            codes[pad] = 0;
        }
        *info = describe_block(&s->weight, grid.scale * unit, total);
    }
    to->offsets[r] = -zero * grid.scale;
    const float variance = sum_lanes(noise);
    is_usable &= !is_measured || (variance > LEAST_NOISE && variance < INFINITY);
    to->noise[r] = is_usable ? sqrtf(variance) : NAN;
}

void simulate_rounding(const rounder *shared, float *row, int64_t width) {
    const rounder round = *shared; /* a private copy cannot alias the row */
    codec grid = make_codec(&round.grid);
    for (int64_t start = 0; start < width; start += round.span) {
        int64_t stop = MIN(start + round.span, width);
        if (round.kind != ROUND_STATIC)
            grid = fit_span(&round, row + start, stop - start);
        for (int64_t k = start; k < stop; k += LANES) {
            vf x = clamp(load_floats(row + k, stop - k) / grid.scale, grid.low, grid.high);
            store_floats(row + k, nearest_level(&round, without_nan(x)) * grid.scale, stop - k);
        }
    }
}

/* Copies bytes in whole vectors where it can, flipping unsigned codes to signed ones. */
INLINE void copy_codes(int8_t *to, const char *from, int64_t count, uint8_t flip) {
    typedef uint8_t run __attribute__((vector_size(16)));
    if (count >= (int64_t)sizeof(vu)) {
        for (int64_t k = 0; k < count; k += sizeof(vu)) {
            int64_t at = MIN(k, count - (int64_t)sizeof(vu));
            store(to + at, (vf)((vu)load(from + at) ^ flip * 0x01010101u));
        }
    } else if (count >= (int64_t)sizeof(run)) {
        for (int64_t k = 0; k < count; k += sizeof(run)) {
            int64_t at = MIN(k, count - (int64_t)sizeof(run));
            run bytes;
            memcpy(&bytes, from + at, sizeof bytes);
            bytes ^= flip;
            memcpy(to + at, &bytes, sizeof bytes);
        }
    } else {
        for (int64_t k = 0; k < count; k++)
            to[k] = from[k] ^ flip;
    }
}

INLINE void gather_patch(const window *p, const char *image, int64_t y, int64_t x, int8_t *to, uint8_t flip,
                         int zero) {
    const int64_t channels = p->channels, line = p->kernel[1] * channels;
    y = y * p->stride[0] - p->padding[0];
    x = x * p->stride[1] - p->padding[1];
    bool one_run = p->dilation[1] == 1 && x >= 0 && x + p->kernel[1] <= p->input[1];
    for (int64_t i = 0; i < p->kernel[0]; i++, y += p->dilation[0], to += line) {
        if (y < 0 || y >= p->input[0]) {
            memset(to, zero, line);
        } else if (one_run) {
            copy_codes(to, image + (y * p->input[1] + x) * channels, line, flip);
        } else {
            for (int64_t j = 0, at = x; j < p->kernel[1]; j++, at += p->dilation[1]) {
                if (at < 0 || at >= p->input[1])
                    memset(to + j * channels, zero, channels);
                else
                    copy_codes(to + j * channels, image + (y * p->input[1] + at) * channels, channels, flip);
            }
        }
    }
}

INLINE int32_t sum_codes(const int8_t *codes, int64_t count) {
    vi sum = splat_int(0);
    int64_t k = 0;
    for (; k + (int64_t)sizeof(vi) <= count; k += sizeof(vi))
        sum = dot_add(sum, (vu)splat_int(0x01010101), (vi)load(codes + k), 7);
    for (; k < count; k += LANES)
        sum += load_signed_bytes(codes + k);
    return sum_ints(sum);
}

/* Rows that arrive as codes: straight copies, or patches of an image. */
static void gather_rows(const linear_step *s, int64_t first, int64_t count, const coded_rows *to) {
    const window patch = s->patch;
    const weights w = s->weight;
    const int64_t depth = padded_depth(&w);
    const uint8_t flip = signed_shift(&s->input.grid);
    const int zero = (int)s->input.grid.zero - flip;
    const float scale = s->input.grid.scale;
    int64_t x = 0, y = 0, image = 0;
    if (patch.channels) {
        x = first % patch.output[1];
        y = first / patch.output[1] % patch.output[0];
        image = first / patch.output[1] / patch.output[0];
    }
    for (int64_t r = 0; r < count; r++) {
        int8_t *codes = to->codes + r * to->stride;
        memset(codes + depth - CHUNK, 0, CHUNK);
        if (!patch.channels) {
            copy_codes(codes, s->input.data + (first + r) * s->input.strides[0], w.depth, flip);
            continue;
        }
        gather_patch(&patch, s->input.data + image * s->input.strides[0], y, x, codes, flip, zero);
        if (++x == patch.output[1]) {
            x = 0;
            y = y + 1 == patch.output[0] ? 0 : y + 1;
            image += y == 0;
        }
    }
    for (int64_t r = 0; r < count; r++) {
        to->blocks[r].scale = scale;
        to->offsets[r] = -zero * scale;
    }
}

void sum_blocks(const linear_step *s, int64_t count, const coded_rows *to) {
    const weights w = s->weight;
    const int64_t depth = padded_depth(&w), block = s->block;
    for (int64_t r = 0; s->input.type != TYPE_F32 && r < count; r++) {
        block_info *info = to->blocks + r;
        for (int64_t k = 0; k < depth; k += block, info += to->rows) {
            int32_t sum = sum_codes(to->codes + r * to->stride + k, MIN(block, depth - k));
            *info = describe_block(&w, s->input.grid.scale, sum);
        }
    }
}

const float *float_row(const linear_step *s, int64_t index, float *room) {
    const prologue *p = &s->before;
    if (s->patch.channels) {
        window bytes = s->patch;
        bytes.channels *= sizeof(float);
        int64_t line = index / bytes.output[1], image = line / bytes.output[0] * s->input.strides[0];
        gather_patch(&bytes, s->input.data + image * sizeof(float), line % bytes.output[0],
                     index % bytes.output[1], (int8_t *)room, 0, 0);
        return room;
    }
    const float *in =
        (const float *)s->input.data + (s->picks ? s->picks[index] : index) * s->input.strides[0];
    if (!(p->norm || p->weight || p->bias || p->hadamard || p->late_weight || p->left))
        return in;
    transform_row(p, in, room, s->weight.depth);
    return room;
}

static void round_rows(const linear_step *s, int64_t first, int64_t count, const coded_rows *to, float *row) {
    int64_t depth = s->weight.depth, padding = padded_depth(&s->weight) - depth;
    memset(row + depth, 0, padding * sizeof(float));
    for (int64_t r = 0; r < count; r++) {
        const float *values = float_row(s, first + r, row);
        if (padding && values != row)
            values = memcpy(row, values, depth * sizeof(float));
        s->reach.inputs ? round_row(s, values, to, r, true) : round_row(s, values, to, r, false);
    }
}

void code_rows(const linear_step *s, int64_t first, int64_t count, const coded_rows *to, float *row) {
    if (s->input.type == TYPE_F32)
        round_rows(s, first, count, to, row);
    else
        gather_rows(s, first, count, to);
}

void split_planes(const linear_step *s, int64_t count, const coded_rows *to) {
    typedef int16_t pairs __attribute__((vector_size(sizeof(vi))));
    for (int64_t r = 0; input_planes(s->weight.codes) == 2 && r < count; r++) {
        int8_t *even = to->codes + r * to->stride, *odd = even + to->stride / 2;
        for (int64_t k = 0; k < s->weight.depth; k += sizeof(vi)) {
            vu codes = (vu)load(even + k);
            store(even + k, (vf)((pairs)(codes << 8) >> 8));
            store(odd + k, (vf)((pairs)codes >> 8));
        }
    }
}
