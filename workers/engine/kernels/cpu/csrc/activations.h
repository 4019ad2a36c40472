/* Rounding activations to bytes, for quantized weights.

   Each GROUP of one row has its own scale, so a token's result does not depend on what shares its
   batch. */
#pragma once
#include "strips.h"

/* One group of one row. They are laid out as [group][row]. */
typedef struct {
    int8_t codes[GROUP];
    float scale, sum; /* The sum is of the codes, for the weights' shifts. */
    word starts[2];   /* of each half, for weights with a scale for each */
} Activations;

/* Compared as integers, NaN is the largest, and so reaches the result through the scale. */
INLINE int32_t magnitude(float x) {
    int32_t bits;
    memcpy(&bits, &x, 4);
    return bits & 0x7fffffff;
}

/* What some weights need of their activations. */
enum {
    LIMITED_PAIRS = 1, /* No two neighbouring codes add up to over 128. */
    STARTS = 2,
};

INLINE int needs_of(const Quantized *matrix) {
    return (PAIRS_SATURATE && matrix->bits == 8) * LIMITED_PAIRS | (matrix->sub_block == 16) * STARTS;
}

static void quantize_row(Activations *out, long stride, const float *x, long size, int needs) {
    for (; size; size -= GROUP, x += GROUP, out += stride) {
        int32_t largest = 0;
        _Pragma("GCC unroll 1") for (int i = 0; i < GROUP; i++) largest = MAX(largest, magnitude(x[i]));
        if (needs & LIMITED_PAIRS)
            _Pragma("GCC unroll 1") for (int i = 0; i < GROUP / 2; i++)
                largest = MAX(largest, magnitude(x[2 * i] + x[2 * i + 1]));
        float limit;
        memcpy(&limit, &largest, 4);
        float factor = limit > 1e-30f ? 127 / limit : 0;
        int32_t codes[GROUP], sum = 0;
        for (int i = 0; i < GROUP; i += LANES) {
            /* Adding 1.5 * 2^23 leaves the nearest integer in the low bits. */
            vec shifted = multiply_add(AT(x + i), splat(factor), splat(12582912.0f));
            *(ints *)(codes + i) = (ints)((words)shifted << 24) >> 24;
        }
        _Pragma("GCC unroll 1") for (int i = 0; i < GROUP; i++) out->codes[i] = codes[i];
        _Pragma("GCC unroll 1") for (int i = 0; i < GROUP; i++) sum += codes[i];
        out->scale = limit / 127, out->sum = sum;
        if (needs & STARTS) EACH(h, 2) out->starts[h] = centring_start(codes + 16 * h);
    }
}
