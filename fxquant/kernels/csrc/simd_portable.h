/* Any little-endian 64-bit CPU: the compiler maps these to whatever vectors it has. */
#pragma once

#define TILE_ROWS (LANES > 4 ? 8 : 4)

typedef uint8_t vb __attribute__((vector_size(LANES)));

INLINE vf multiply_add(vf a, vf b, vf c) { return a * b + c; }
INLINE vf minimum(vf a, vf b) { return choose(a < b, a, b); }
INLINE vf maximum(vf a, vf b) { return choose(a > b, a, b); }

INLINE float sum_lanes(vf x) {
    UNROLL for (int i = LANES - 1; i > 0; i--) x[(i - 1) / 2] += x[i];
    return x[0];
}

INLINE int32_t sum_ints(vi x) {
    UNROLL for (int i = 1; i < LANES; i++) x[0] += x[i];
    return x[0];
}

INLINE float max_lanes(vf x) {
    UNROLL for (int i = 1; i < LANES; i++) x[0] = MAX(x[0], x[i]);
    return x[0];
}

INLINE void sum_lanes4(float *out, vf a, vf b, vf c, vf d) {
    const float four[] = {sum_lanes(a), sum_lanes(b), sum_lanes(c), sum_lanes(d)};
    memcpy(out, four, sizeof four);
}

INLINE vf load_half(const void *p) {
    vh halves;
    memcpy(&halves, p, sizeof halves);
    vu bits = __builtin_convertvector(halves, vu), magnitude = bits & 0x7fff;
    vf normal = (vf)((magnitude << 13) + (112u << 23));
    vf value = minimum(normal, normal * 2 - 0x1p-14f); /* the second is the subnormal reading */
    value = choose(magnitude >= 0x7c00, (vf)(magnitude << 13 | 0x7f800000u), value);
    return (vf)((vu)value | (bits & 0x8000) << 16);
}

INLINE void store_half(void *p, vf x) {
    vu magnitude = (vu)x & 0x7fffffffu;
    vu normal = (magnitude - (112u << 23) + 0xfff + (magnitude >> 13 & 1)) >> 13;
    vu subnormal = (vu)((vf)magnitude + 0.5f) - (126u << 23);
    vu bits = (vu)choose(magnitude < 113u << 23, (vf)subnormal, (vf)normal);
    bits = (vu)choose(magnitude >= 143u << 23, (vf)splat_int(0x7c00), (vf)bits);
    bits |= (vu)(magnitude > 0x7f800000u) & 0x200;
    vh halves = __builtin_convertvector(bits | ((vu)x >> 16 & 0x8000), vh);
    memcpy(p, &halves, sizeof halves);
}

INLINE vi load_bytes(const void *p) {
    const uint8_t *bytes = p;
    vi lanes;
    UNROLL for (int i = 0; i < LANES; i++) lanes[i] = bytes[i];
    return lanes;
}

INLINE vi load_signed_bytes(const void *p) { return (load_bytes(p) ^ 128) - 128; }

INLINE void store_bytes(void *p, vi x) {
    vb bytes = __builtin_convertvector(x, vb);
    memcpy(p, &bytes, sizeof bytes);
}

INLINE vu look_up(const uint8_t *table, vu bytes) {
    uint8_t entries[sizeof bytes];
    memcpy(entries, &bytes, sizeof bytes);
    for (size_t i = 0; i < sizeof bytes; i++)
        entries[i] = table[entries[i]];
    return (vu)load(entries);
}

INLINE vi dot_add(vi sums, vu weights, vi inputs, int bits) {
    (void)bits;
    /* One byte product always fits 16 bits, where even baseline vector units multiply well. */
    typedef int16_t pairs __attribute__((vector_size(4 * LANES)));
    pairs even = (pairs)(weights & 0x00ff00ffu) * ((pairs)((vu)inputs << 8) >> 8);
    pairs odd = (pairs)(weights >> 8 & 0x00ff00ffu) * ((pairs)inputs >> 8);
    sums += ((vi)even >> 16) + ((vi)((vu)even << 16) >> 16);
    return sums + ((vi)odd >> 16) + ((vi)((vu)odd << 16) >> 16);
}
