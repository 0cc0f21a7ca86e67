/* Sums in 16 bits for weights of 7 and 8 bits, where the inputs are small enough to prove them exact.
 *
 * Without VNNI, half of a product's multiplications only widen pairs to 32 bits. But a range is set by its
 * outliers, so most codes lie near their zero point, and a whole run of them fits a sum of 16 bits. The few
 * quads that would overflow it are taken out, and multiplied apart. The integer sums are those of every other
 * kernel, so the data decides only the time. */
#pragma once
#include "kernels.h"
#include "weights.h"

/* With fewer rows the weights' memory sets the pace, and with fewer columns the sorting does. */
#define LEAST_SMALL_ROWS 8
#define LEAST_SMALL_COLUMNS 64
#define QUADS_PER_OUTLIER 6

INLINE bool may_be_small(const linear_step *s) {
    return SMALL_INPUTS && (s->weight.codes == CODES_7 || s->weight.codes == CODES_8) &&
           s->block >= padded_depth(&s->weight) && s->rows >= LEAST_SMALL_ROWS &&
           s->weight.columns >= LEAST_SMALL_COLUMNS;
}

typedef struct {
    int32_t row, quad;
    int16_t even[2], odd[2];
} outlier;

typedef struct {
    int32_t zero;          /* what was taken off its codes */
    int32_t start;         /* takes the weights' center off its outliers' products */
    int32_t first_outlier; /* a row past the last has only this */
} small_row;

typedef struct {
    int64_t *run; /* inputs that share a sum of 16 bits; zero if these rows are not small */
    int8_t *codes;
    int64_t stride;
    uint32_t *starts; /* as [run][row]: where the two sums of a column start, to take the center off */
    small_row *rows;
    outlier *outliers;
} small_rows;

INLINE int64_t most_outliers(const weights *w, int64_t rows) {
    return rows * padded_depth(w) / (4 * QUADS_PER_OUTLIER);
}

/* These exist only with SMALL_INPUTS. A caller tests that itself, for the call to vanish at -O0 too. */
void split_outliers(const linear_step *s, const coded_rows *inputs, int64_t count, const small_rows *to);
/* As multiply_codes. */
void multiply_small(const weights *w, int64_t panel, const coded_rows *inputs, const small_rows *small,
                    int64_t first, int64_t count, float *sums);
