/* What happens to a row of floats: norms, Hadamard transforms and Kronecker products. */
#include "kernels.h"

static float row_variance(const float *in, int64_t width, float mean) {
    vf sum = splat(0);
    int64_t k = 0;
    for (; k + LANES <= width; k += LANES)
        sum += (load(in + k) - mean) * (load(in + k) - mean);
    float total = sum_lanes(sum);
    for (; k < width; k++)
        total += (in[k] - mean) * (in[k] - mean);
    return total / width;
}

/* The unscaled Walsh-Hadamard transform of one vector: each lane meets the one that differs in a bit. */
INLINE vf hadamard_lanes(vf x) {
    static const int32_t numbers[] = {0, 1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11, 12, 13, 14, 15};
    const vi lane = (vi)load(numbers);
    UNROLL for (int stage = 0; stage < __builtin_ctz(LANES); stage++) {
        const int bit = 1 << stage;
        x = x * choose((lane & bit) != 0, splat(-1), splat(1)) + pick_lanes(x, lane ^ bit);
    }
    return x;
}

/* The transform of each run of so many vectors, which stay in registers. */
INLINE void hadamard_runs(const float *in, float *row, int64_t width, float scale, const int vectors) {
    for (int64_t k = 0; k < width; k += vectors * LANES) {
        vf x[4];
        UNROLL for (int i = 0; i < vectors; i++) x[i] = hadamard_lanes(load(in + k + i * LANES) * scale);
        UNROLL for (int gap = 1; gap < vectors; gap *= 2) {
            UNROLL for (int i = 0; i < vectors; i++) {
                if (i & gap) {
                    const vf a = x[i - gap], b = x[i];
                    x[i - gap] = a + b;
                    x[i] = a - b;
                }
            }
        }
        UNROLL for (int i = 0; i < vectors; i++) store(row + k + i * LANES, x[i]);
    }
}

/* The orthonormal Walsh-Hadamard transform of each run of `size` values, a power of two. */
static void hadamard(const float *in, float *row, int64_t width, int64_t size) {
    const int64_t done = size >= LANES ? MIN(size, 4 * LANES) : 1;
    const float scale = 1.0f / sqrtf(size);
    if (done == 4 * LANES)
        hadamard_runs(in, row, width, scale, 4);
    else if (done == 2 * LANES)
        hadamard_runs(in, row, width, scale, 2);
    else if (done == LANES)
        hadamard_runs(in, row, width, scale, 1);
    for (int64_t k = 0; done == 1 && k < width; k++)
        row[k] = in[k] * scale;
    for (int64_t gap = done; gap < size; gap *= 2) {
        for (int64_t base = 0; base < width; base += 2 * gap) {
            for (int64_t k = base; k < base + gap; k += LANES) {
                vf a = load_floats(row + k, gap), b = load_floats(row + k + gap, gap);
                store_floats(row + k, a + b, gap);
                store_floats(row + k + gap, a - b, gap);
            }
        }
    }
}

#define STRIP (4 * LANES)

/* The weighted sum of `count` vectors that lie `stride` apart, over at most a strip of their values. */
INLINE void combine(const float *weights, const float *vectors, int64_t count, int64_t stride, float *out,
                    int64_t width) {
    vf sums[STRIP / LANES] = {{0}};
    for (int64_t k = 0; k < count; k++) {
        UNROLL for (int i = 0; i < STRIP / LANES; i++) {
            if (i * LANES < width)
                sums[i] += load_floats(vectors + k * stride + i * LANES, width - i * LANES) * weights[k];
        }
    }
    UNROLL for (int i = 0; i < STRIP / LANES; i++) {
        if (i * LANES < width)
            store_floats(out + i * LANES, sums[i], width - i * LANES);
    }
}

static void combine_strip(const float *weights, const float *vectors, int64_t count, int64_t stride,
                          float *out, int64_t width) {
    width >= STRIP ? combine(weights, vectors, count, stride, out, STRIP)
                   : combine(weights, vectors, count, stride, out, width);
}

static void kronecker(const prologue *p, float *row, int64_t width) {
    const int64_t columns = p->right_size, rows = width / columns;
    float copy[MAX(MOST_LEFT * STRIP, MOST_RIGHT)];
    for (int64_t r = 0; r < rows; r++) {
        memcpy(copy, row + r * columns, columns * sizeof(float));
        for (int64_t c = 0; c < columns; c += STRIP)
            combine_strip(copy, p->right + c, columns, columns, row + r * columns + c, columns - c);
    }
    for (int64_t c = 0; c < columns; c += STRIP) {
        for (int64_t r = 0; r < rows; r++)
            memcpy(copy + r * STRIP, row + r * columns + c, MIN(STRIP, columns - c) * sizeof(float));
        for (int64_t r = 0; r < rows; r++)
            combine_strip(p->left + r * rows, copy, rows, STRIP, row + r * columns + c, columns - c);
    }
}

void transform_row(const prologue *p, const float *in, float *out, int64_t width) {
    const float *weight = p->weight, *bias = p->bias;
    float mean = p->norm == NORM_LAYER ? sum_floats(in, width) / width : 0, scale = 1;
    if (p->norm != NORM_NONE)
        scale = 1.0f / sqrtf(row_variance(in, width, mean) + (float)p->epsilon);
    if (p->norm == NORM_LAYER && scale == 0) /* the variance overflowed, which PyTorch shows too */
        scale = NAN;
    const bool only_turns = p->hadamard && p->norm == NORM_NONE && !weight && !bias;
    for (int64_t k = 0; !only_turns && k < width; k += LANES) {
        vf x = (load_floats(in + k, width - k) - mean) * scale;
        if (weight)
            x *= load_floats(weight + k, width - k);
        if (bias)
            x += load_floats(bias + k, width - k);
        store_floats(out + k, x, width - k);
    }
    if (p->hadamard)
        hadamard(only_turns ? in : out, out, width, p->hadamard);
    for (int64_t k = 0; p->late_weight && k < width; k += LANES) {
        vf x = load_floats(out + k, width - k) * load_floats(p->late_weight + k, width - k);
        store_floats(out + k, x, width - k);
    }
    if (p->left)
        kronecker(p, out, width);
}

#define ROWS_PER_TASK 8

static int64_t normalize_tasks(const void *step, int phase, int threads) {
    (void)phase, (void)threads;
    return ceil_div(((const normalize_step *)step)->rows, ROWS_PER_TASK);
}

static void normalize_task(const void *step, int phase, int64_t task, worker *self) {
    (void)phase, (void)self;
    const normalize_step *s = step;
    for (int64_t r = task * ROWS_PER_TASK; r < MIN((task + 1) * ROWS_PER_TASK, s->rows); r++) {
        const float *in = (const float *)s->input.data + r * s->input.strides[0];
        transform_row(&s->before, in, s->output + r * s->width, s->width);
    }
}

const kernel NORMALIZE_KERNEL = {sizeof(normalize_step), 1, normalize_tasks, normalize_task, NULL, NULL};
