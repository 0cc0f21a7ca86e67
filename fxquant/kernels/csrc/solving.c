/* The solvers' inner loops, as numerics/inner_loops.py defines them. */
#include "kernels.h"
#include "rounding.h"

/* Rows that are rounded side by side, in vectors. Their sums hide each other's latency. */
#define WAYS 4
#define VALUES_PER_THREAD (1 << 15)

typedef struct {
    vf scale, zero_point, offset;
} affine;

/* The nearest element, less its zero point. */
INLINE vf nearest_step(const solver_grid *grid, vf x, affine a) {
    x = (x - a.offset) / a.scale;
    if (grid->level_count) {
        vf level = splat(grid->levels[0]);
        for (int64_t i = 1; i < grid->level_count; i++) {
            const float middle = (grid->levels[i - 1] + grid->levels[i]) / 2;
            level = choose(without_nan(x) >= middle, splat(grid->levels[i]), level);
        }
        return level;
    }
    const float low = grid->round.grid.low, high = grid->round.grid.high;
    return nearest_level(&grid->round, minimum(high - a.zero_point, maximum(low - a.zero_point, x)));
}

INLINE vf load_or_zero(const float *values, int64_t at, int64_t count) {
    return values ? load_floats(values + at, count) : splat(0);
}

static void round_strip(const round_block_call *c, int64_t group, int64_t first) {
    const solver_grid grid = c->grid; /* a private copy cannot alias the output */
    vf errors[MOST_SOLVED_COLUMNS][WAYS];
    for (int64_t j = 0; j < c->columns; j++) {
        const int64_t column = group * c->columns + j;
        const float *shares = c->shares + column * c->columns;
        vf carried[WAYS] = {{0}};
        for (int64_t i = 0; i < j; i++) {
            UNROLL for (int way = 0; way < WAYS; way++) carried[way] += errors[i][way] * shares[i];
        }
        UNROLL for (int way = 0; way < WAYS; way++) {
            const int64_t row = first + way * LANES, count = c->rows - row, at = column * c->rows + row;
            errors[j][way] = splat(0);
            if (count <= 0)
                continue;
            const affine a = {load_floats(grid.scales + at, count), load_or_zero(grid.zero_points, at, count),
                              load_or_zero(grid.offsets, at, count)};
            const vf step = nearest_step(&grid, load_floats(c->wanted + at, count) + carried[way], a);
            errors[j][way] = load_floats(c->start + at, count) - (step * a.scale + a.offset);
            store_floats(c->elements + at, step + a.zero_point, count);
            store_floats(c->errors + at, errors[j][way], count);
        }
    }
}

static void round_strips(int64_t begin, int64_t end, void *call) {
    const round_block_call *c = call;
    const int64_t strips = ceil_div(c->rows, WAYS * LANES);
    for (int64_t i = begin; i < end; i++)
        round_strip(c, i / strips, i % strips * WAYS * LANES);
}

/* Of at most a vector of values. */
INLINE vf error_terms(const rounding_errors_call *c, int64_t at, int64_t count, affine a, float per_unit,
                      const bool is_usual) {
    const vf x = load_floats(c->values + at, count), costs = load_floats(c->costs + at, count);
    const vf error = (nearest_step(&c->grid, x, a) * a.scale + a.offset - x) * per_unit;
    vf terms = is_usual ? costs * error * error : costs;
    for (int64_t i = 0; !is_usual && i < c->power; i++)
        terms *= magnitude(error);
    return terms;
}

INLINE void sum_rows(const rounding_errors_call *c, int64_t begin, int64_t end, const bool is_usual) {
    const solver_grid *grid = &c->grid;
    for (int64_t r = begin; r < end; r++) {
        const affine a = {splat(grid->scales[r]), splat(grid->zero_points ? grid->zero_points[r] : 0),
                          splat(grid->offsets ? grid->offsets[r] : 0)};
        const float per_unit = 1 / c->units[r];
        double total = 0; /* a row may be a whole tensor */
        for (int64_t at = r * c->width, row_end = at + c->width; at < row_end;) {
            vf sum = splat(0);
            for (const int64_t stop = MIN(at + 4096, row_end); at < stop; at += LANES)
                sum += error_terms(c, at, is_usual ? LANES : stop - at, a, per_unit, is_usual);
            total += sum_lanes(sum);
        }
        c->totals[r] = total;
    }
}

/* The usual call has squared errors of integers, in whole vectors. Its loop then has no branch. */
static void sum_errors(int64_t begin, int64_t end, void *call) {
    const rounding_errors_call c = *(const rounding_errors_call *)call;
    if (c.power == 2 && c.width % LANES == 0 && !c.grid.level_count && !c.grid.round.relative_step)
        sum_rows(&c, begin, end, true);
    else
        sum_rows(&c, begin, end, false);
}

/* Returns whether the thread pool failed. */
static int64_t share_out(range_function work, void *call, int64_t count, int64_t values, parallel_for pool) {
    if (pool)
        return pool(0, count, ceil_div(VALUES_PER_THREAD, MAX(values, 1)), work, call) != 0;
    work(0, count, call);
    return 0;
}

EXPORT int64_t fxq_round_block(round_block_call *c, parallel_for pool) {
    const int64_t strips = c->groups * ceil_div(c->rows, WAYS * LANES);
    return share_out(round_strips, c, strips, c->columns * WAYS * LANES, pool);
}

EXPORT int64_t fxq_rounding_errors(rounding_errors_call *c, parallel_for pool) {
    return share_out(sum_errors, c, c->rows, c->width, pool);
}
