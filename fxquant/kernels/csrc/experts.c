/* The linear layers of all of a mixture's experts, as one step.
 *
 * Threads count a step's tasks before its inputs exist. So there are tasks for as many blocks of rows as
 * any routing can make, and the last ones may find nothing to do. */
#include "kernels.h"
#include "weights.h"

static division divide(const experts_step *s, int threads) {
    const linear_step *layer = &s->layer;
    division d = {.block_rows = MIN(most_block_rows(layer), layer->rows)};
    d.row_blocks = MIN(layer->rows, s->experts + 1 + layer->rows / d.block_rows);
    return divide_panels(layer, d, ceil_div(layer->rows, d.row_blocks), threads);
}

typedef struct {
    int64_t expert, first, rows;
} row_block;

/* The rows that no expert takes count as one more expert's. */
static row_block find_block(const experts_step *s, int64_t index, int64_t block_rows) {
    const int64_t rows = s->layer.rows;
    for (int64_t expert = 0, start = 0, stop; expert <= s->experts; expert++, start = stop) {
        stop = expert < s->experts ? MIN(MAX(s->ends[expert], start), rows) : rows;
        for (int64_t first = start; first < stop; first += block_rows)
            if (index-- == 0)
                return (row_block){expert, first, MIN(block_rows, stop - first)};
    }
    return (row_block){0};
}

static linear_step layer_of(const experts_step *s, row_block block) {
    linear_step layer = s->layer;
    const int64_t panels = block.expert * ceil_div(layer.weight.columns, PANEL);
    layer.rows = block.rows;
    layer.weight.data += block.expert * s->expert_bytes;
    if (layer.weight.sums)
        layer.weight.sums += panels * PANEL;
    if (layer.reach.inputs) {
        layer.reach.inputs += block.expert * 2 * padded_depth(&layer.weight);
        layer.reach.panels += 2 * panels;
    }
    return layer;
}

static bool picks_badly(const experts_step *s, row_block block) {
    for (int64_t r = block.first; s->layer.picks && r < block.first + block.rows; r++)
        if (s->layer.picks[r] < 0 || s->layer.picks[r] >= s->input_rows)
            return true;
    return false;
}

static int64_t experts_tasks(const void *step, int phase, int threads) {
    (void)phase;
    if (((const experts_step *)step)->layer.rows == 0)
        return 0;
    const division d = divide(step, threads);
    return d.row_blocks * d.panel_runs;
}

static void experts_task(const void *step, int phase, int64_t task, worker *self) {
    (void)phase;
    const experts_step *s = step;
    if (self->loaded < 0)
        self->cut = divide(s, self->threads);
    const division d = self->cut;
    const row_block block = find_block(s, task / d.panel_runs, d.block_rows);
    const bool is_bad = picks_badly(s, block);
    self->bad_index |= is_bad;
    if (block.rows && block.expert < s->experts && !is_bad) {
        const linear_step layer = layer_of(s, block);
        if (self->loaded != task / d.panel_runs)
            self->loaded = -1; /* the weights are new too */
        run_block(&layer, &d, task, block.first, block.rows, self);
    } else if (task % d.panel_runs == 0) {
        const int64_t row_bytes = s->layer.after.output.strides[0] * sizeof(float);
        memset(s->layer.after.output.data + block.first * row_bytes, 0, block.rows * row_bytes);
    }
}

static int64_t experts_scratch(const void *step) {
    return linear_scratch(&((const experts_step *)step)->layer);
}

const kernel EXPERTS_KERNEL = {sizeof(experts_step), 1, experts_tasks, experts_task, experts_scratch, NULL};
