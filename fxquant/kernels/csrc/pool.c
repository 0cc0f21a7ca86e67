/* Windows that keep channels apart: max pooling, mean pooling and depthwise convolution. */
#include "kernels.h"

#define TASK_PIXELS 32

/* The taps of a window along one axis that fall inside the image. */
typedef struct {
    int64_t origin, first, stop;
} reach;

INLINE reach find_reach(const window *p, int axis, int64_t position) {
    reach r = {position * p->stride[axis] - p->padding[axis], 0, p->kernel[axis]};
    while (r.first < r.stop && r.origin + r.first * p->dilation[axis] < 0)
        r.first++;
    while (r.first < r.stop && r.origin + (r.stop - 1) * p->dilation[axis] >= p->input[axis])
        r.stop--;
    return r;
}

/* Writes one pixel's channels to `sums`, which is [panel][TASK_PIXELS][PANEL]. */
INLINE void pool_pixel(const pool_step *s, int64_t pixel, float *sums, const int64_t pooling,
                       const int64_t type) {
    const window p = s->patch;
    const codec grid = make_codec(&s->input.grid);
    const int64_t size = element_size(type), line = pixel / p.output[1];
    const reach ys = find_reach(&p, 0, line % p.output[0]);
    const reach xs = find_reach(&p, 1, pixel % p.output[1]);
    const char *image = s->input.data + line / p.output[0] * s->input.strides[0] * size;
    for (int64_t c = 0; c < p.channels; c += LANES) {
        vf total = splat(pooling == POOL_MAX ? -INFINITY : 0);
        for (int64_t i = ys.first; i < ys.stop; i++) {
            int64_t start = (ys.origin + i * p.dilation[0]) * p.input[1] + xs.origin;
            for (int64_t j = xs.first; j < xs.stop; j++) {
                const char *at = image + ((start + j * p.dilation[1]) * p.channels + c) * size;
                vf x = load_some(at, type, &grid, p.channels - c);
                if (pooling == POOL_MAX)
                    total = type == TYPE_F32 ? choose(x != x, x, maximum(x, total)) : maximum(x, total);
                else if (pooling == POOL_MEAN)
                    total += x;
                else
                    total +=
                        x * load_floats(s->taps + (i * p.kernel[1] + j) * p.channels + c, p.channels - c);
            }
        }
        if (pooling == POOL_MEAN)
            total /= (float)(p.kernel[0] * p.kernel[1]);
        store(sums + c / PANEL * TASK_PIXELS * PANEL + c % PANEL, total);
    }
}

INLINE void pool_typed(const pool_step *s, int64_t pixel, float *sums, const int64_t pooling) {
    if (s->input.type == TYPE_U8)
        pool_pixel(s, pixel, sums, pooling, TYPE_U8);
    else if (s->input.type == TYPE_I8)
        pool_pixel(s, pixel, sums, pooling, TYPE_I8);
    else
        pool_pixel(s, pixel, sums, pooling, TYPE_F32);
}

static int64_t pool_tasks(const void *step, int phase, int threads) {
    (void)phase, (void)threads;
    return ceil_div(((const pool_step *)step)->rows, TASK_PIXELS);
}

static void pool_task(const void *step, int phase, int64_t task, worker *self) {
    (void)phase;
    const pool_step *s = step;
    float *sums = (float *)self->scratch;
    int64_t first = task * TASK_PIXELS, count = MIN(TASK_PIXELS, s->rows - first);
    for (int64_t r = 0; r < count; r++) {
        if (s->pooling == POOL_MAX)
            pool_typed(s, first + r, sums + r * PANEL, POOL_MAX);
        else if (s->pooling == POOL_MEAN)
            pool_typed(s, first + r, sums + r * PANEL, POOL_MEAN);
        else
            pool_typed(s, first + r, sums + r * PANEL, POOL_DEPTHWISE);
    }
    for (int64_t c = 0; c < s->patch.channels; c += PANEL)
        finish_panel(&s->after, sums + c * TASK_PIXELS, first, count, c, s->patch.channels, (row_offsets){0},
                     NULL);
}

static int64_t pool_scratch(const void *step) {
    return round_up(((const pool_step *)step)->patch.channels, PANEL) * TASK_PIXELS * sizeof(float);
}

const kernel POOL_KERNEL = {sizeof(pool_step), 1, pool_tasks, pool_task, pool_scratch, NULL};
