/* AMX's instructions as Intel's manual defines them, in scalar C. Whatever would fault aborts. */
#include <assert.h>
#include <stdint.h>
#include <string.h>

typedef struct {
    int rows, row_bytes;
    uint8_t bytes[16][64];
} model_tile;

static _Thread_local model_tile model_tiles[8];

static inline model_tile *configured(int tile) {
    assert(model_tiles[tile].rows && model_tiles[tile].row_bytes % 4 == 0);
    return &model_tiles[tile];
}

static inline void model_configure(const uint8_t *shapes) {
    assert(shapes[0] == 1);
    for (int i = 1; i < 64; i++)
        assert(!shapes[i] || (i >= 16 && i < 32) || (i >= 48 && i < 56));
    for (int i = 0; i < 8; i++) {
        model_tile *tile = &model_tiles[i];
        *tile =
            (model_tile){.rows = shapes[48 + i], .row_bytes = shapes[16 + 2 * i] | shapes[17 + 2 * i] << 8};
        assert(tile->rows <= 16 && tile->row_bytes <= 64 && !tile->rows == !tile->row_bytes);
    }
}

static inline void model_dot(model_tile *sums, const model_tile *a, const model_tile *b) {
    assert(sums->rows == a->rows && sums->row_bytes == b->row_bytes && a->row_bytes == 4 * b->rows);
    for (int r = 0; r < sums->rows; r++) {
        for (int c = 0; c < sums->row_bytes; c += 4) {
            uint32_t sum;
            memcpy(&sum, sums->bytes[r] + c, 4);
            for (int k = 0; k < a->row_bytes; k++)
                sum += (int8_t)a->bytes[r][k] * b->bytes[k / 4][c + k % 4];
            memcpy(sums->bytes[r] + c, &sum, 4);
        }
    }
}

#define TILE_CONFIGURE(shapes) model_configure((const uint8_t *)(shapes))
#define TILE_RELEASE() memset(model_tiles, 0, sizeof model_tiles)
#define TILE_ZERO(tile) memset(configured(tile)->bytes, 0, 16 * 64)
#define TILE_LOAD(tile, from, stride)                                                                        \
    for (int r = 0; r < configured(tile)->rows; r++)                                                         \
    memcpy(model_tiles[tile].bytes[r], (const char *)(from) + r * (stride), model_tiles[tile].row_bytes)
#define TILE_STORE(tile, to, stride)                                                                         \
    for (int r = 0; r < configured(tile)->rows; r++)                                                         \
    memcpy((char *)(to) + r * (stride), model_tiles[tile].bytes[r], model_tiles[tile].row_bytes)
#define TILE_DOT(sums, inputs, weights) model_dot(configured(sums), configured(inputs), configured(weights))
