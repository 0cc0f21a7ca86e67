/* The steps that the executor runs, and the solvers' calls.
 *
 * Python reads its field offsets and constants from this file (see layout.py), so keep it to
 * plain enums and to structs with one field a line, each eight bytes wide or another struct.
 * Strides count elements. Every pointer and extent has been checked by the time it gets here. */
#pragma once
#include <stdint.h>

enum step_kind {
    STEP_LINEAR, STEP_LOOKUP, STEP_NORMALIZE, STEP_MAP, STEP_POOL, STEP_ATTEND,
    STEP_EXPERTS, STEP_REDUCE, STEP_ROUTE, STEP_MIX, STEP_RECUR
};
enum element { TYPE_F32, TYPE_F16, TYPE_BF16, TYPE_U8, TYPE_I8, TYPE_E4M3, TYPE_E5M2 };
/* How weight codes are stored. CODES_7 takes a byte, but cannot saturate AVX2's byte products. */
enum codes {
    CODES_2, CODES_3, CODES_4, CODES_FP4, CODES_IQ4, CODES_5, CODES_6, CODES_7, CODES_8,
    CODES_E4M3, CODES_E5M2,
    CODES_F32 /* plain floats, as [panel][input][PANEL] */
};
/* An I8 scale or shift is multiplied by its outer group's float16. */
enum scales { SCALES_F32, SCALES_F16, SCALES_I8 };
enum shift { SHIFT_NONE, SHIFT_ZERO_POINT, SHIFT_I8, SHIFT_F16, SHIFT_F32 };
enum norm { NORM_NONE, NORM_RMS, NORM_LAYER };
enum rounding { ROUND_NONE, ROUND_STATIC, ROUND_SYMMETRIC, ROUND_ASYMMETRIC };
enum curve { CURVE_NONE, CURVE_CLAMP, CURVE_SILU, CURVE_GELU, CURVE_GELU_TANH, CURVE_SIGMOID, CURVE_SOFTPLUS };
enum combine { COMBINE_NONE, COMBINE_ADD, COMBINE_MUL, COMBINE_DIV };
enum reduction { REDUCE_SUM, REDUCE_SOFTMAX, REDUCE_TOP };
enum pooling { POOL_MAX, POOL_MEAN, POOL_DEPTHWISE };
enum mask { MASK_NONE, MASK_BOOL, MASK_FLOAT };
enum packing { CHUNK = 16 }; /* inputs that are packed together */
enum limits { MAX_KEY_SPLITS = 8, FEW_QUERIES = 16, MAX_THREADS = 128, MOST_SOLVED_COLUMNS = 256 };
enum factor_limits { MOST_LEFT = 256, MOST_RIGHT = 128 };
/* Sizes of a sum, in units of its noise. Of normal sums, half are redone at an error of 6%. */
enum noise_limits { CLEAR_OF_NOISE = 24, NEAR_NOISE = 12, LOST_IN_NOISE = 2 };

/* A static grid: value = (code - zero) * scale, with codes in [low, high]. Scale 0 is no grid. */
typedef struct {
    double scale;
    double zero;
    double low;
    double high;
} coding;

/* How activations are rounded. A dynamic scale is max(highest / up, -lowest / down), or
 * (highest - lowest) / up with a zero point, and is then raised to what its type can store. */
typedef struct {
    int64_t kind;
    coding grid;
    int64_t span; /* values that share one dynamic scale */
    double up;
    double down;
    double least_scale;
    double most_scale;
    double scale_quantum;
    int64_t scale_carry; /* the scale's bits become (bits + carry) & mask */
    int64_t scale_mask;
    double least_binade; /* these two describe a small float's levels, and are zero for integers */
    double relative_step;
} rounder;

typedef struct {
    char *data;
    int64_t type;
    int64_t strides[4];
    coding grid;
} operand;

/* value = (code - center) * scale + shift; weights.h describes the layout. */
typedef struct {
    char *data;
    int64_t codes;
    int64_t columns;
    int64_t depth;
    int64_t group;
    int64_t outer_group; /* zero unless the scales are I8 */
    int64_t center;
    int64_t scales;
    int64_t shift;
    const float *sums; /* of each column's values; only activations with a zero point need them */
} weights;

typedef struct {
    int64_t curve;
    double low;
    double high;
} activation;

/* What happens to a row on its way in: norm, weight, bias, Hadamard, a second weight, and then, with the
 * row laid out as a matrix X, left X right. */
typedef struct {
    int64_t norm;
    double epsilon;
    const float *weight;
    const float *bias;
    int64_t hadamard;
    const float *late_weight;
    const float *left;
    const float *right;
    int64_t right_size;
} prologue;

/* What happens to a sum on its way out, in the order of the fields. */
typedef struct {
    const float *bias;
    activation first;
    int64_t gated;
    coding regrid;
    operand residual;
    activation last;
    operand output;
} epilogue;

/* How far a rounding error in each input moves each panel's sums; see redo.h. */
typedef struct {
    const char *inputs;  /* a bfloat16 for each input, to the padded depth */
    const float *panels; /* for each panel, a typical column's norm, and the count of non-zero columns */
} sensitivity;

/* A sliding window over a dense channels-last image. Pairs are (vertical, horizontal). */
typedef struct {
    int64_t channels;
    int64_t input[2];
    int64_t output[2];
    int64_t kernel[2];
    int64_t stride[2];
    int64_t padding[2];
    int64_t dilation[2];
} window;

/* A linear layer; a convolution when the window has channels. */
typedef struct {
    weights weight;
    operand input;
    int64_t rows;
    const int64_t *picks; /* if given, the row of a float input that each row reads */
    window patch;
    prologue before;
    rounder round;
    sensitivity reach; /* given when the rounding is no part of the model, and only saves time */
    /* Inputs that share one integer sum; this divides the weights' group and the rounder's span.
     * Zero chooses the float kernel. */
    int64_t block;
    epilogue after;
} linear_step;

/* A linear layer for each expert, on rows that are sorted by expert. Rows past the last end give zeros.
 * `layer` is the first expert's; the others' weights, sums and sensitivities follow its own. */
typedef struct {
    linear_step layer;
    int64_t experts;
    int64_t expert_bytes;
    const int32_t *ends;
    int64_t input_rows;
} experts_step;

/* Along dense rows. REDUCE_TOP gives the `count` largest values, in order, and their indices. */
typedef struct {
    int64_t reduction;
    operand input;
    int64_t rows;
    int64_t width;
    int64_t count;
    float *output;
    int64_t *indices;
} reduce_step;

/* A stable sort of the experts that the tokens chose, `per_token` each. */
typedef struct {
    const int64_t *choices;
    int64_t count;
    int64_t per_token;
    int64_t experts;
    int64_t *sorted;
    int64_t *order;  /* which choice each sorted one is */
    int64_t *tokens; /* and whose */
    int64_t *places; /* where each choice went */
    int32_t *ends;
} route_step;

/* Each token's weighted sum of the input rows at its places. */
typedef struct {
    operand input;
    const int64_t *places;
    operand weights;
    int64_t tokens;
    int64_t per_token;
    int64_t width;
    float *output;
} mix_step;

/* The delta rule if there is a `beta`, or else a selective scan, as numerics/recurrences.py defines them.
 * Tensors are [batch][token][head][channel] with dense channels. States are dense, and may be the same. */
typedef struct {
    int64_t batch;
    int64_t tokens;
    int64_t heads;
    int64_t group; /* heads that share a query and a key */
    int64_t key_width;
    int64_t value_width;
    int64_t decay_width; /* one, or the key's */
    operand query;
    operand key;
    operand value;
    operand log_decay;
    operand beta;
    const float *past;
    float *present;
    operand output;
} recur_step;

/* Rows of packed weights, or the same rows from each of some float tables. */
typedef struct {
    weights weight;
    operand tables;
    int64_t table_count;
    const int64_t *indices;
    int64_t rows;
    int64_t wrap; /* whether negative indices count from the end */
    float *output;
} lookup_step;

typedef struct {
    operand input;
    int64_t rows;
    int64_t width;
    prologue before;
    float *output;
} normalize_step;

/* output = last(combine(first(left * multiplier + addend), right)) over four strided dimensions. */
typedef struct {
    int64_t shape[4];
    operand left;
    double multiplier;
    double addend;
    activation first;
    int64_t combine;
    operand right;
    activation last;
    operand output;
} map_step;

typedef struct {
    int64_t pooling;
    operand input;
    int64_t rows;
    window patch;
    const float *taps; /* depthwise only: [kernel height][kernel width][channels] */
    epilogue after;
} pool_step;

/* One side of a KV cache. A dynamic scale, then any zero point, follows each row as a float. */
typedef struct {
    operand rows;
    rounder round;
} cache;

/* Tensors are [batch][head][token][channel] with dense channels; the mask's last axis is keys. */
typedef struct {
    int64_t batch;
    int64_t kv_heads;
    int64_t group; /* query heads for each KV head */
    int64_t queries;
    int64_t fresh; /* keys that this step brings */
    int64_t past;
    int64_t width;
    double scale;
    double softcap;
    int64_t causal;
    operand query;
    operand key;
    operand value;
    operand cos;
    operand sin;
    int64_t rotary; /* leading channels that RoPE turns */
    int64_t mask_kind;
    operand mask;
    int64_t dropped; /* the keys before the cache's first, which the mask still covers */
    int64_t append; /* zero when the caches are simply the key and value tensors */
    cache keys;
    cache values;
    float *partials;
    operand output;
} attend_step;

/* value = (element - zero_point) * scale + offset. Zero points and offsets may be absent. */
typedef struct {
    rounder round;
    const float *levels; /* if the elements are a table */
    int64_t level_count;
    const float *scales;
    const float *zero_points;
    const float *offsets;
} solver_grid;

/* Arrays are dense, as [group][column][row]; the shares are [group][column][column]. */
typedef struct {
    solver_grid grid;
    int64_t groups;
    int64_t columns;
    int64_t rows;
    const float *wanted;
    const float *start;
    const float *shares;
    float *elements;
    float *errors;
} round_block_call;

/* The parameters, units and totals are one for each row. */
typedef struct {
    solver_grid grid;
    int64_t rows;
    int64_t width;
    int64_t power;
    const float *values;
    const float *costs;
    const float *units;
    float *totals;
} rounding_errors_call;
