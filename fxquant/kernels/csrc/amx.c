/* An unpacked panel times a strip of rows, on AMX's tiles.
 *
 * Tiles 0 to 3 hold the sums of the strip's two halves and the panel's two, 4 and 5 the inputs, and 6 and 7
 * the weights. Tests on other CPUs bring their own definitions of the instructions. */
#include "unpacked.h"

#if FXQ_AMX && defined(__linux__) && !defined(TILE_LOAD)
#include <unistd.h>

/* Linux kills a process that has not asked for the tiles: arch_prctl(ARCH_REQ_XCOMP_PERM, XTILEDATA). */
EXPORT int64_t fxq_is_usable(void) { return syscall(158, 0x1023, 18) == 0; }
#else
EXPORT int64_t fxq_is_usable(void) { return true; }
#endif

#if FXQ_AMX

#ifndef TILE_LOAD /* GCC's own versions do not tell it which memory they touch */
#define TILE_CONFIGURE(shapes) __asm__ volatile("ldtilecfg (%0)" ::"r"(shapes) : "memory")
#define TILE_RELEASE() __asm__ volatile("tilerelease" ::)
#define TILE_ZERO(tile) __asm__ volatile("tilezero %%tmm" #tile::)
#define TILE_LOAD(tile, from, stride)                                                                        \
    __asm__ volatile("tileloadd (%0,%1,1), %%tmm" #tile::"r"(from), "r"((int64_t)(stride)) : "memory")
#define TILE_STORE(tile, to, stride)                                                                         \
    __asm__ volatile("tilestored %%tmm" #tile ", (%0,%1,1)" ::"r"(to), "r"((int64_t)(stride)) : "memory")
#define TILE_DOT(sums, inputs, weights)                                                                      \
    __asm__ volatile("tdpbsud %%tmm" #weights ", %%tmm" #inputs ", %%tmm" #sums::)
#endif

#define HALF_ROWS 16
_Static_assert(STRIP_ROWS == 2 * HALF_ROWS && LANES == 16, "a tile is half a strip by half a panel");

static void configure(int rows, int step) {
    _Alignas(64) struct {
        uint8_t palette, reserved[15];
        uint16_t row_bytes[16];
        uint8_t rows[16];
    } shapes = {.palette = 1};
    const int top = MIN(rows, HALF_ROWS), bottom = rows - top;
    const int heights[] = {top, top, bottom, bottom, top, bottom, step / 4, step / 4};
    for (int tile = 0; tile < 8; tile++) {
        shapes.rows[tile] = heights[tile];
        shapes.row_bytes[tile] = !heights[tile] ? 0 : tile == 4 || tile == 5 ? step : sizeof(vi);
    }
    TILE_CONFIGURE(&shapes);
}

INLINE void sum_block(const unpacked_block *block, const int8_t *inputs, int64_t stride, int64_t depth,
                      int step, bool has_bottom, vi (*sums)[2]) {
    TILE_ZERO(0);
    TILE_ZERO(1);
    if (has_bottom) {
        TILE_ZERO(2);
        TILE_ZERO(3);
    }
    for (int64_t k = 0; k < depth; k += step) {
        TILE_LOAD(4, inputs + k, stride);
        TILE_LOAD(6, &block->quads[k / 4][0], WORD_BYTES);
        TILE_DOT(0, 4, 6);
        TILE_LOAD(7, &block->quads[k / 4][1], WORD_BYTES);
        TILE_DOT(1, 4, 7);
        if (has_bottom) {
            TILE_LOAD(5, inputs + HALF_ROWS * stride + k, stride);
            TILE_DOT(2, 5, 6);
            TILE_DOT(3, 5, 7);
        }
    }
    TILE_STORE(0, &sums[0][0], sizeof *sums);
    TILE_STORE(1, &sums[0][1], sizeof *sums);
    if (has_bottom) {
        TILE_STORE(2, &sums[HALF_ROWS][0], sizeof *sums);
        TILE_STORE(3, &sums[HALF_ROWS][1], sizeof *sums);
    }
}

INLINE void add_block(const unpacked_block *block, vi (*sums)[2], const block_info *info, int64_t rows,
                      float *out, const bool shifted) {
    const vf scales[2] = {block->scales[0], block->scales[1]},
             shifts[2] = {block->shifts[0], block->shifts[1]};
    for (int64_t r = 0; r < rows; r++) {
        const block_info row = info[r];
        UNROLL for (int h = 0; h < 2; h++) {
            float *to = out + r * PANEL + h * LANES;
            const vf total = multiply_add(to_float(sums[r][h] + row.start), scales[h] * row.scale, load(to));
            store(to, shifted ? multiply_add(shifts[h], splat(row.total), total) : total);
        }
    }
}

/* The vector units scale each block's sums while the tiles work on the next. */
void multiply_unpacked(const weights *w, int64_t panel, int64_t block, const unpacked_block *unpacked,
                       const coded_rows *inputs, int64_t first, int64_t count, float *sums) {
    const int64_t depth = padded_depth(w), blocks = ceil_div(depth, block), size = panel_bytes(w);
    const int64_t share = first ? 0 : ceil_div(size, blocks); /* of the next panel, to prefetch */
    const int step = (block | depth) % 64 ? 32 : 64;
    const int8_t *codes = inputs->codes + first * inputs->stride;
    const unpacked_block *earlier = NULL;
    _Alignas(64) vi exact[2][STRIP_ROWS][2];
    memset(sums, 0, count * PANEL * sizeof(float));
    configure(count, step);
    for (int64_t i = 0; i <= blocks; i++) {
        const int64_t length = i < blocks ? MIN(block, depth - i * block) : 0;
        if (length)
            sum_block(unpacked, codes + i * block, inputs->stride, length, step, count > HALF_ROWS,
                      exact[i % 2]);
        if (i) {
            const block_info *info = inputs->blocks + (i - 1) * inputs->rows + first;
            prefetch_streams((read_ahead){w->data + (panel + 1) * size, 0, 1}, (i - 1) * share, i * share);
            if (w->shift == SHIFT_NONE)
                add_block(earlier, exact[(i - 1) % 2], info, count, sums, false);
            else
                add_block(earlier, exact[(i - 1) % 2], info, count, sums, true);
        }
        earlier = unpacked;
        unpacked = length ? (const unpacked_block *)(unpacked->quads + length / 4) : NULL;
    }
    TILE_RELEASE();
}

#endif
