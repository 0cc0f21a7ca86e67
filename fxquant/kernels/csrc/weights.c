/* Packing weights into the layout of weights.h, and decoding them again. */
#include "weights.h"
#include "kernels.h"

/* Adds one column's codes to a chunk that started as zeros. */
INLINE void pack_chunk(char *chunk, int column, const uint8_t *source, int64_t count, int64_t codes) {
    const int bits = low_bits(codes), extra = stored_bits(codes) - bits;
    uint32_t quads[4] = {0}, words[4] = {0}, high = 0;
    memcpy(quads, source, MIN(count, CHUNK));
    char *high_bits = chunk + bits / 2 * WORD_BYTES + 4 * (extra == 1 ? column % LANES : column);
    if (extra)
        memcpy(&high, high_bits, 4);
    for (int quad = 0; quad < 4; quad++) {
        words[quad * bits / 8] |= (quads[quad] & ((1u << bits) - 1) * 0x01010101u) << (quad * bits % 8);
        const int to = extra == 1 ? quad + column / LANES * 4 : 2 * quad;
        high |= (quads[quad] >> bits & ((1u << extra) - 1) * 0x01010101u) << to;
    }
    for (int word = 0; word < bits / 2; word++)
        memcpy(chunk + word * WORD_BYTES + 4 * column, &words[word], 4);
    if (extra)
        memcpy(high_bits, &high, 4);
}

EXPORT int64_t fxq_panel_bytes(const weights *w) { return panel_bytes(w); }

/* Fills `panels` panels at w->data from dense arrays of whole panels: unsigned codes as
 * [column][input], and each panel's headers in the order of its stream. */
EXPORT void fxq_pack(const weights *w, int64_t panels, const uint8_t *codes, const char *headers) {
    for (int64_t panel = 0; panel < panels; panel++, codes += PANEL * w->depth) {
        cursor at = panel_start(w, w->data + panel * panel_bytes(w));
        for (int64_t k = 0; k < w->depth; k += CHUNK, at.chunk += chunk_bytes(w->codes)) {
            char *before = (char *)at.chunk;
            enter(w, &at, k);
            memcpy(before, headers, at.chunk - before);
            headers += at.chunk - before;
            memset((char *)at.chunk, 0, chunk_bytes(w->codes));
            for (int column = 0; column < PANEL; column++)
                pack_chunk((char *)at.chunk, column, codes + column * w->depth + k, w->depth - k, w->codes);
        }
    }
}

/* The codes that fxq_pack was given, as [column][input]. */
EXPORT void fxq_unpack(const weights *w, int64_t panels, uint8_t *codes) {
    const int64_t kind =
        stored_bits(w->codes) == 4 ? CODES_4 : w->codes; /* the codes, and not their levels */
    for (int64_t panel = 0; panel < panels; panel++, codes += PANEL * w->depth) {
        cursor at = panel_start(w, w->data + panel * panel_bytes(w));
        for (int64_t k = 0; k < w->depth; k += CHUNK, at.chunk += chunk_bytes(kind)) {
            enter(w, &at, k);
            for (int64_t i = k; i < MIN(k + CHUNK, w->depth); i += 4) {
                const int quad = (i - k) / 4;
                const vu quads[2] = {unpack_quad(at.chunk, quad, 0, kind),
                                     unpack_quad(at.chunk, quad, 1, kind)};
                for (int column = 0; column < PANEL; column++)
                    memcpy(codes + column * w->depth + i, (char *)quads + 4 * column, MIN(4, w->depth - i));
            }
        }
    }
}

INLINE void decode_chunk(const weights *w, cursor at, float *out, const int64_t codes) {
    for (int line = 0; line < chunk_bytes(codes); line += 64)
        __builtin_prefetch(at.chunk + PREFETCH_BYTES + line);
    UNROLL for (int half = 0; half < 2; half++) {
        vf scales = load_scales(w, at, half), shifts = load_shifts(w, at, half, scales);
        int32_t center = w->center;
        UNROLL for (int quad = 0; quad < CHUNK / 4; quad++) {
            vu bytes = unpack_quad(at.chunk, quad, half, codes);
            UNROLL for (int i = 0; i < 4; i++) {
                vu code = bytes >> 8 * i;
                vf level = codes >= CODES_E4M3 ? decode_fp8(code, codes == CODES_E4M3 ? 3 : 2)
                                               : to_float((vi)(code & 0xff) - center);
                store(out + (4 * quad + i) * PANEL + half * LANES, level * scales + shifts);
            }
        }
    }
}

static cursor seek(const weights *w, int64_t panel, int64_t k) {
    const char *first = w->data + panel * panel_bytes(w);
    const int64_t group = k - k % w->group, outer = w->outer_group ? k - k % w->outer_group : -1;
    cursor at = {first + bytes_before(w, group), first, first + bytes_before(w, MAX(outer, 0)), group, outer};
    if (outer != group)
        at.outer_end += w->outer_group;
    enter(w, &at, group);
    at.chunk += code_bytes(w, k - group);
    return at;
}

INLINE void decode_chunks(const weights *w, int64_t panel, int64_t start, float *out, const int64_t codes) {
    cursor at = seek(w, panel, start);
    for (int64_t k = start; k < MIN(start + SLAB, w->depth); k += CHUNK, at.chunk += chunk_bytes(codes)) {
        enter(w, &at, k);
        decode_chunk(w, at, out + (k - start) * PANEL, codes);
    }
}

void decode_slab(const weights *shared, int64_t panel, int64_t start, float *out) {
    const weights w = *shared; /* a private copy cannot alias the output */
    switch (w.codes) {
    case CODES_2:
        return decode_chunks(&w, panel, start, out, CODES_2);
    case CODES_3:
        return decode_chunks(&w, panel, start, out, CODES_3);
    case CODES_4:
        return decode_chunks(&w, panel, start, out, CODES_4);
    case CODES_FP4:
        return decode_chunks(&w, panel, start, out, CODES_FP4);
    case CODES_IQ4:
        return decode_chunks(&w, panel, start, out, CODES_IQ4);
    case CODES_5:
        return decode_chunks(&w, panel, start, out, CODES_5);
    case CODES_6:
        return decode_chunks(&w, panel, start, out, CODES_6);
    case CODES_E4M3:
        return decode_chunks(&w, panel, start, out, CODES_E4M3);
    case CODES_E5M2:
        return decode_chunks(&w, panel, start, out, CODES_E5M2);
    default:
        return decode_chunks(&w, panel, start, out, CODES_8);
    }
}

static int64_t lookup_tasks(const void *step, int phase, int threads) {
    (void)phase, (void)threads;
    const lookup_step *s = step;
    return s->table_count * s->rows;
}

static void lookup_task(const void *step, int phase, int64_t row, worker *self) {
    (void)phase;
    const lookup_step *s = step;
    int64_t index = s->indices[row % s->rows], depth = s->weight.depth;
    index += s->wrap && index < 0 ? s->weight.columns : 0;
    float *out = s->output + row * depth, *slab = (float *)self->scratch;
    if (index < 0 || index >= s->weight.columns) {
        memset(out, 0, depth * sizeof(float));
        self->bad_index = true;
    } else if (!s->weight.data) {
        int64_t offset = row / s->rows * s->tables.strides[0] + index * s->tables.strides[1];
        memcpy(out, (const float *)s->tables.data + offset, depth * sizeof(float));
    } else {
        for (int64_t start = 0; start < depth; start += SLAB) {
            decode_slab(&s->weight, index / PANEL, start, slab);
            for (int64_t k = 0; k < MIN(SLAB, depth - start); k++)
                out[start + k] = slab[k * PANEL + index % PANEL];
        }
    }
}

static int64_t lookup_scratch(const void *step) {
    (void)step;
    return SLAB * PANEL * sizeof(float);
}

const kernel LOOKUP_KERNEL = {sizeof(lookup_step), 1, lookup_tasks, lookup_task, lookup_scratch, NULL};
