/* Linear layers and convolutions: cutting the work into tasks, and running one.
 *
 * A task is a block of input rows times a run of weight panels. Each thread prepares the rows
 * that it needs in its own scratch, so a layer is a single phase and its codes stay in one core. */
#include "crossed.h"
#include "kernels.h"
#include "redo.h"
#include "small_inputs.h"
#include "unpacked.h"
#include "weights.h"

/* Budgets in bytes: a block of rows should stay in L2 beside the weights that stream through. */
#define ROW_BLOCK_BYTES (448 << 10)
#define RESIDENT_WEIGHT_BYTES (320 << 10)
#define MAX_BLOCK_ROWS 256
/* Tiles times weight bytes in each stream of a task: enough to dwarf the cost of claiming it. */
#define TASK_WORK (32 << 10)

static int64_t row_bytes(const linear_step *s) {
    /* A plane holds whole chunks, and whole vectors, as split_planes splits a row by those. */
    int64_t depth = round_up(s->weight.depth, MAX(32, sizeof(vi)));
    int64_t bytes = depth * (s->block ? input_planes(s->weight.codes) : 4);
    return round_up(bytes, 64) | 64; /* an odd number of cache lines spreads rows over the sets */
}

int64_t most_block_rows(const linear_step *s) {
    int64_t panels = ceil_div(s->weight.columns, PANEL);
    if (panels * panel_bytes(&s->weight) <= RESIDENT_WEIGHT_BYTES)
        return STRIP_ROWS;
    int64_t fitting = ROW_BLOCK_BYTES / row_bytes(s) / TILE_ROWS * TILE_ROWS;
    return MIN(MAX(fitting, TILE_ROWS), MAX_BLOCK_ROWS);
}

division divide_panels(const linear_step *s, division d, int64_t usual_rows, int threads) {
    d.panels = ceil_div(s->weight.columns, PANEL);
    d.streams = s->block && usual_rows < TILE_ROWS ? STREAMS : 1;
    d.parts = d.panel_runs = 1;
    if (d.row_blocks >= 8 * threads)
        return d;
    if (d.streams > 1) /* each thread follows its own streams */
        d.parts = MIN(ceil_div(threads, d.row_blocks), d.panels);
    const int64_t work = panel_bytes(&s->weight) * ceil_div(usual_rows, TILE_ROWS);
    d.panel_runs = d.parts * ceil_div(ceil_div(d.panels, d.parts * d.streams), MAX(TASK_WORK / work, 1));
    return d;
}

/* Each of [start, stop) begins a set of panels, which ends before `end`. */
typedef struct {
    int64_t start, stop, apart, end;
} panel_run;

static panel_run find_run(const division *d, int64_t task) {
    const int64_t runs = d->panel_runs / d->parts, part = task % d->panel_runs / runs, run = task % runs;
    const int64_t first = part * d->panels / d->parts, end = (part + 1) * d->panels / d->parts;
    const int64_t apart = ceil_div(end - first, d->streams);
    return (panel_run){first + run * apart / runs, first + (run + 1) * apart / runs, apart, end};
}

INLINE read_ahead streams_of(const linear_step *s, const division *d, panel_run run) {
    const int64_t size = panel_bytes(&s->weight);
    return (read_ahead){s->weight.data + run.start * size, run.apart * size, d->streams};
}

static division divide(const linear_step *s, int threads) {
    division d = {.block_rows = s->rows, .row_blocks = 1};
    if (s->rows > TILE_ROWS) {
        int64_t blocks = ceil_div(s->rows, most_block_rows(s));
        /* Threads that share a block each prepare it; with rows to spare, give each its own. */
        if (s->rows >= 2 * STRIP_ROWS * threads)
            blocks = round_up(blocks, threads);
        d.block_rows = round_up(ceil_div(s->rows, blocks), TILE_ROWS);
        d.row_blocks = ceil_div(s->rows, d.block_rows);
    }
    return divide_panels(s, d, d.block_rows, threads);
}

typedef struct {
    float *sums, *slab, *row, *redone;
    wide_block *widened;
    unpacked_block *unpacked;
    coded_rows inputs;
    small_rows small;
    int64_t bytes;
} workspace;

static void *carve(char *base, int64_t *used, int64_t bytes) {
    void *start = base ? base + *used : NULL;
    *used += round_up(bytes, 64);
    return start;
}

INLINE bool may_redo(const linear_step *s) { return s->block && s->round.kind >= ROUND_SYMMETRIC; }

INLINE small_rows lay_out_small(const weights *weight, int64_t rows, char *base, int64_t *used) {
    const int64_t depth = padded_depth(weight);
    small_rows small = {.stride = round_up(depth + sizeof(vi), 64) | 64};
    small.run = carve(base, used, sizeof(int64_t));
    small.codes = carve(base, used, rows * small.stride);
    small.starts = carve(base, used, rows * depth / CHUNK * sizeof(uint32_t));
    small.rows = carve(base, used, (rows + 1) * sizeof(small_row));
    small.outliers = carve(base, used, most_outliers(weight, rows) * sizeof(outlier));
    return small;
}

INLINE bool is_small(const workspace *w) { return w->small.run && *w->small.run; }

INLINE workspace lay_out(const linear_step *s, int64_t rows, char *base) {
    workspace w = {.bytes = 0};
    int64_t depth = padded_depth(&s->weight), blocks = s->block ? ceil_div(depth, s->block) : 0;
    w.sums = carve(base, &w.bytes, MAX(rows, STRIP_ROWS) * PANEL * sizeof(float));
    w.slab = carve(base, &w.bytes, SLAB * PANEL * sizeof(float));
    w.row = carve(base, &w.bytes, depth * sizeof(float));
    w.widened = carve(base, &w.bytes, is_crossed(s) ? widened_bytes(&s->weight, s->block) : 0);
    w.unpacked = carve(base, &w.bytes, is_unpacked(s) ? unpacked_bytes(&s->weight, s->block) : 0);
    w.inputs.stride = row_bytes(s);
    w.inputs.codes = carve(base, &w.bytes, rows * w.inputs.stride);
    w.inputs.rows = rows;
    w.inputs.blocks = carve(base, &w.bytes, rows * blocks * sizeof(block_info));
    w.inputs.offsets = carve(base, &w.bytes, rows * sizeof(float));
    w.inputs.noise = carve(base, &w.bytes, rows * sizeof(float));
    w.redone = carve(base, &w.bytes, may_redo(s) ? MIN(rows, STRIP_ROWS) * depth * sizeof(float) : 0);
    if (may_be_small(s))
        w.small = lay_out_small(&s->weight, rows, base, &w.bytes);
    return w;
}

static void load_rows(const linear_step *s, const workspace *w, int64_t first, int64_t rows) {
    if (s->block) {
        code_rows(s, first, rows, &w->inputs, w->row);
        if (SMALL_INPUTS && may_be_small(s))
            split_outliers(s, &w->inputs, rows, &w->small);
        if (!is_small(w) || s->weight.shift != SHIFT_NONE)
            sum_blocks(s, rows, &w->inputs);
        if (is_small(w))
            return;
        split_planes(s, rows, &w->inputs);
        if (CROSSED_PRODUCTS && is_crossed(s))
            subtract_row_terms(s, &w->inputs, rows);
        return;
    }
    for (int64_t r = 0; r < rows; r++) {
        float *out = (float *)(w->inputs.codes + r * w->inputs.stride);
        const float *values = float_row(s, first + r, out);
        if (values != out)
            memcpy(out, values, s->weight.depth * sizeof(float));
        if (s->round.kind != ROUND_NONE)
            simulate_rounding(&s->round, out, s->weight.depth);
    }
}

static void float_panel(const linear_step *s, const workspace *w, int64_t panel, int64_t first,
                        int64_t rows) {
    const float *inputs = (const float *)w->inputs.codes;
    for (int64_t k = 0; k < s->weight.depth; k += SLAB) {
        const float *values = w->slab;
        if (s->weight.codes == CODES_F32)
            values = (const float *)s->weight.data + (panel * s->weight.depth + k) * PANEL;
        else
            decode_slab(&s->weight, panel, k, w->slab);
        multiply_floats(inputs + k, w->inputs.stride / sizeof(float), 1, rows, values,
                        MIN(SLAB, s->weight.depth - k), w->sums, k > 0);
    }
    finish_panel(&s->after, w->sums, first, rows, panel * PANEL, s->weight.columns, (row_offsets){0}, NULL);
}

/* A panel touches one cache line of each row, far apart, which no hardware prefetcher follows. */
INLINE void prefetch_strip(const operand *o, int64_t first, int64_t rows, int64_t column) {
    const int64_t size = element_size(o->type);
    for (int64_t r = first; o->data && r < first + rows; r++)
        __builtin_prefetch(o->data + (r * o->strides[0] + column + PANEL - 1) * size, 0, 2);
}

INLINE void finish_sums(const linear_step *s, const workspace *w, int64_t panel, int64_t first, int64_t r,
                        int64_t count, float *sums) {
    const uint32_t wrong = may_redo(s) ? rows_to_redo(s, panel, count, w->inputs.noise + r, sums) : 0;
    if (wrong)
        redo_rows(s, panel, first + r, wrong, w->inputs.offsets + r, sums, w->slab, w->redone);
    finish_panel(&s->after, sums, first + r, count, panel * PANEL, s->weight.columns,
                 (row_offsets){w->inputs.offsets + r, s->round.kind != ROUND_ASYMMETRIC}, s->weight.sums);
}

static void integer_streams(const linear_step *s, const workspace *w, panel_set panels, int64_t first,
                            int64_t rows) {
    _Static_assert(STREAMS * TILE_ROWS <= STRIP_ROWS, "the streams share one strip of sums");
    for (int64_t i = 0; s->reach.panels && i < panels.count; i++)
        __builtin_prefetch(s->reach.panels + 2 * (panels.first + i * panels.apart));
    multiply_codes(&s->weight, panels, s->block, &w->inputs, 0, rows, w->sums);
    for (int64_t i = 0; i < panels.count; i++)
        finish_sums(s, w, panels.first + i * panels.apart, first, 0, rows, w->sums + i * TILE_ROWS * PANEL);
}

static void integer_panel(const linear_step *s, const workspace *w, int64_t panel, int64_t first,
                          int64_t rows) {
    if (s->reach.panels)
        __builtin_prefetch(s->reach.panels + 2 * panel);
    if (CROSSED_PRODUCTS && is_crossed(s) && !is_small(w))
        widen_panel(&s->weight, panel, s->block, w->widened);
    if (UNPACKS && is_unpacked(s))
        unpack_panel(&s->weight, panel, s->block, w->unpacked);
    for (int64_t r = 0; r < rows; r += STRIP_ROWS) {
        int64_t count = MIN(STRIP_ROWS, rows - r);
        if (s->rows > STRIP_ROWS) {
            const int64_t column = panel * PANEL / (s->after.gated ? 2 : 1);
            prefetch_strip(&s->after.output, first + r, count, column);
            prefetch_strip(&s->after.residual, first + r, count, column);
        }
        if (SMALL_INPUTS && is_small(w))
            multiply_small(&s->weight, panel, &w->inputs, &w->small, r, count, w->sums);
        else if (CROSSED_PRODUCTS && is_crossed(s))
            multiply_crossed(&s->weight, panel, s->block, w->widened, &w->inputs, r, count, w->sums);
        else if (UNPACKS && is_unpacked(s))
            multiply_unpacked(&s->weight, panel, s->block, w->unpacked, &w->inputs, r, count, w->sums);
        else
            multiply_codes(&s->weight, (panel_set){panel, 0, 1}, s->block, &w->inputs, r, count, w->sums);
        finish_sums(s, w, panel, first, r, count, w->sums);
    }
}

static int64_t linear_tasks(const void *step, int phase, int threads) {
    (void)phase;
    if (((const linear_step *)step)->rows == 0)
        return 0;
    division d = divide(step, threads);
    return d.row_blocks * d.panel_runs;
}

void run_block(const linear_step *s, const division *d, int64_t task, int64_t first, int64_t rows,
               worker *self) {
    workspace w = lay_out(s, d->block_rows, self->scratch);
    const int64_t block = task / d->panel_runs;
    const panel_run run = find_run(d, task);
    if (self->loaded != block) {
        /* Start the weights on their way while the rows are prepared. */
        for (int64_t at = 0; self->loaded < 0 && s->reach.inputs && at < 2 * s->weight.depth; at += 64)
            __builtin_prefetch(s->reach.inputs + at);
        if (self->loaded < 0)
            prefetch_streams(streams_of(s, d, run), 0, PREFETCH_BYTES / d->streams);
        load_rows(s, &w, first, rows);
        self->loaded = block;
    }
    for (int64_t start = run.start; start < run.stop; start++) {
        if (d->streams > 1 && rows < TILE_ROWS) {
            const panel_set panels = {start, run.apart, ceil_div(run.end - start, run.apart)};
            integer_streams(s, &w, panels, first, rows);
            continue;
        }
        for (int64_t panel = start; panel < run.end; panel += run.apart) {
            if (!s->block)
                float_panel(s, &w, panel, first, rows);
            else
                integer_panel(s, &w, panel, first, rows);
        }
    }
}

static void linear_task(const void *step, int phase, int64_t task, worker *self) {
    (void)phase;
    const linear_step *s = step;
    if (self->loaded < 0)
        self->cut = divide(s, self->threads);
    const division *d = &self->cut;
    const int64_t first = task / d->panel_runs * d->block_rows;
    run_block(s, d, task, first, MIN(d->block_rows, s->rows - first), self);
}

int64_t linear_scratch(const void *step) {
    const linear_step *s = step;
    return lay_out(s, MIN(most_block_rows(s), round_up(s->rows, TILE_ROWS)), NULL).bytes;
}

static read_ahead linear_first_read(const void *step, int64_t task, int threads) {
    const linear_step *s = step;
    division d = divide(s, threads);
    return streams_of(s, &d, find_run(&d, task));
}

const kernel LINEAR_KERNEL = {sizeof(linear_step), 1, linear_tasks, linear_task, linear_scratch,
                              linear_first_read};
