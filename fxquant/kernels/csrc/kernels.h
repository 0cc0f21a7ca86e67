/* What the executor needs from a kernel, and the pieces that kernels share. */
#pragma once
#include "elements.h"

#ifdef _WIN32
#define EXPORT __declspec(dllexport)
#else
#define EXPORT __attribute__((visibility("default")))
#endif

/* PyTorch's thread pool. */
typedef void (*range_function)(int64_t begin, int64_t end, void *context);
typedef int32_t (*parallel_for)(int64_t begin, int64_t end, int64_t grain, range_function, void *);

/* How far ahead of a sequential read to prefetch: about what one core reads in a memory latency. */
#define PREFETCH_BYTES 8192

/* A core reads memory faster in several long streams than in one. So where a layer has too few rows to keep
 * it busy, it multiplies this many panels by turns, from far apart. */
#define STREAMS 4
#define STREAM_PREFETCH_BYTES 1024

/* Panels first, first + apart, and so on. */
typedef struct {
    int64_t first, apart, count;
} panel_set;

/* Where `count` streams begin. */
typedef struct {
    const char *first;
    int64_t apart, count;
} read_ahead;

INLINE void prefetch_streams(read_ahead streams, int64_t start, int64_t stop) {
    for (int64_t at = start; at < stop; at += 64)
        for (int64_t i = 0; i < streams.count; i++)
            __builtin_prefetch(streams.first + i * streams.apart + at, 0, 2);
}

/* How a layer is cut into tasks: blocks of rows, times runs of panels. The panels are cut into parts, each
 * part into streams, and a run takes a stretch of each of its part's streams. */
typedef struct {
    int64_t block_rows, row_blocks, panels, panel_runs, parts, streams;
} division;

typedef struct {
    char *scratch;
    int threads;
    int64_t loaded; /* which inputs the scratch holds; -1 at the start of each phase */
    bool bad_index;
    division cut; /* of the layer that those inputs are for */
} worker;

/* Rows whose sums are finished together. */
#define STRIP_ROWS 32

/* A step runs as phases of independent tasks; a phase ends before the next one starts. The last two
 * functions are optional. */
typedef struct {
    size_t step_bytes;
    int phases;
    int64_t (*tasks)(const void *step, int phase, int threads);
    void (*run)(const void *step, int phase, int64_t task, worker *self);
    int64_t (*scratch_bytes)(const void *step);
    /* Where the constants that a task reads begin, for a thread to prefetch while it waits. */
    read_ahead (*first_read)(const void *step, int64_t task, int threads);
} kernel;

extern const kernel LINEAR_KERNEL, LOOKUP_KERNEL, NORMALIZE_KERNEL, MAP_KERNEL, POOL_KERNEL, ATTEND_KERNEL;
extern const kernel EXPERTS_KERNEL, REDUCE_KERNEL, ROUTE_KERNEL, MIX_KERNEL, RECUR_KERNEL;

/* What the integer kernel needs to know about one block of one input row. */
typedef struct {
    float scale;
    int32_t start; /* the integer sum starts here, which takes the weights' center off */
    float total;   /* scale * sum of the codes, which the weights' shifts multiply */
} block_info;

/* Input rows as int8 codes: value = code * block scale + row offset. */
typedef struct {
    int8_t *codes;
    int64_t stride;
    block_info *blocks; /* as [block][row] */
    int64_t rows;
    float *offsets;
    float *noise; /* of each rounded row, as redo.h reads it; NaN where its codes are of no use */
} coded_rows;

/* transforms.c */
void transform_row(const prologue *p, const float *in, float *out, int64_t width);

/* rows.c */
void simulate_rounding(const rounder *round, float *row, int64_t width);
/* An input row after the prologue, or an image patch: either where it lies, or written to `room`. */
const float *float_row(const linear_step *s, int64_t index, float *room);
void code_rows(const linear_step *s, int64_t first, int64_t count, const coded_rows *to, float *row);
/* Rows that arrived as codes have only their first scale until this describes their blocks. */
void sum_blocks(const linear_step *s, int64_t count, const coded_rows *to);
/* Where the weights take two planes of inputs, turns the rows into those. */
void split_planes(const linear_step *s, int64_t count, const coded_rows *to);

/* linear.c */
int64_t most_block_rows(const linear_step *s);
/* Fills in the panels of a division whose blocks are set, and mostly have `usual_rows` rows. */
division divide_panels(const linear_step *s, division d, int64_t usual_rows, int threads);
/* Runs a task, whose block is rows [first, first + rows). */
void run_block(const linear_step *s, const division *d, int64_t task, int64_t first, int64_t rows,
               worker *self);
int64_t linear_scratch(const void *step);

/* matmul.c: both write sums as [row][PANEL]. Several panels take fewer than TILE_ROWS rows, and their sums
 * are TILE_ROWS rows apart. */
void multiply_codes(const weights *w, panel_set panels, int64_t block, const coded_rows *inputs,
                    int64_t first, int64_t count, float *sums);
void multiply_floats(const float *left, int64_t row_stride, int64_t depth_stride, int64_t rows,
                     const float *right, int64_t depth, float *sums, bool accumulate);

typedef struct {
    const float *values;
    bool are_equal;
} row_offsets;

/* epilogue.c: finishes `rows` rows of a panel of sums that starts at `column` of `columns`. */
void finish_panel(const epilogue *e, float *sums, int64_t first, int64_t rows, int64_t column,
                  int64_t columns, row_offsets offsets, const float *column_sums);
