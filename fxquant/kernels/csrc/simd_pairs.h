/* Dot products for x86 without VNNI, whose instructions multiply and add two neighbours, not four. */
#pragma once

typedef uint16_t shorts __attribute__((vector_size(4 * LANES)));

/* Eight dot_adds of 4-bit weights reach at most 8 * 2 * 15 * 128, which int16 holds, as it does four
 * of 5-bit weights. */
#define NARROW_SUMS 1

INLINE vi widen_sums(vi sums) { return multiply_short_pairs(sums, splat_int(0x00010001)); }

/* Stops the compiler from reordering the additions, which would spill every product. */
INLINE vi in_order(vi sums) {
    __asm__ volatile("" : "+v"(sums));
    return sums;
}

INLINE vi dot_add(vi sums, vu weights, vi inputs, int bits) {
    vi pairs = multiply_byte_pairs(weights, inputs);
    return in_order(bits <= 5 ? (vi)((shorts)sums + (shorts)pairs) : sums + widen_sums(pairs));
}

/* Two dot_adds into sums of 16 bits. Zen spreads them over its units best with both products first. */
INLINE void dot_add_narrow(vi sums[2], vu low, vu high, vi inputs) {
    const vi first = in_order(multiply_byte_pairs(low, inputs));
    const vi second = in_order(multiply_byte_pairs(high, inputs));
    sums[0] = in_order((vi)((shorts)sums[0] + (shorts)first));
    sums[1] = in_order((vi)((shorts)sums[1] + (shorts)second));
}

/* A pair of full-range byte products saturates int16, so 8-bit weights multiply in 16 bits. */
#define SPLIT_INPUTS 1

INLINE vi dot_add_plane(vi sums, vu weights, vi inputs, int plane) {
    shorts codes = plane ? (shorts)weights >> 8 : (shorts)weights & 0xff;
    return in_order(sums + multiply_short_pairs((vi)codes, inputs));
}
