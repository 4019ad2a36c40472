/* The inner loop for quantized weights: one strip times any number of rows.

   A group's codes are unpacked once, and stay in registers while all the rows pass them. */
#pragma once
#include "activations.h"

/* Few rows wait on memory, and get a tenth to a fifth less from it with a quarter of this lead. */
#define PREFETCH_BYTES (512 * LANES)

/* Add the products of a group that has one scale to the sums of a few rows. */
INLINE void add_whole(vec *sums, const words *codes, Scaling scaling, const Activations *x,
                      int rows, int bits) {
    ints products[ROWS_AT_ONCE];
    const int8_t *inputs[ROWS_AT_ONCE];
    EACH(r, rows) inputs[r] = x[r].codes;
    dots(products, codes, inputs, rows, STEPS, bits);
    EACH(r, rows) {
        vec unscaled = multiply_add(to_floats(products[r]), scaling.scale, scaling.shift * x[r].sum);
        sums[r] = multiply_add(unscaled, splat(x[r].scale), sums[r]);
    }
}

INLINE void half_dots(ints *products, const words *codes, const Activations *x, int rows, int half) {
    const int8_t *inputs[ROWS_AT_ONCE];
    word starts[ROWS_AT_ONCE];
    EACH(r, rows) inputs[r] = x[r].codes + 16 * half, starts[r] = x[r].starts[half];
    centred_dots(products, codes + 4 * half, inputs, starts, rows);
}

/* The same, where each half of the group has its own scale. */
INLINE void add_halves(vec *sums, const words *codes, const Scaling *halves, const Activations *x,
                       int rows) {
    ints first[ROWS_AT_ONCE], second[ROWS_AT_ONCE];
    half_dots(first, codes, x, rows, 0);
    half_dots(second, codes, x, rows, 1);
    EACH(r, rows) {
        vec unscaled = to_floats(first[r]) * halves[0].scale;
        unscaled = multiply_add(to_floats(second[r]), halves[1].scale, unscaled);
        sums[r] = multiply_add(unscaled, splat(x[r].scale), sums[r]);
    }
}

INLINE void add_group(vec *sums, const words *codes, const Scaling *scalings, const Activations *x,
                      int rows, int halves, int bits) {
    if (halves == 2) add_halves(sums, codes, scalings, x, rows);
    else add_whole(sums, codes, *scalings, x, rows, bits);
}

INLINE void multiply_strip_fixed(vec *restrict sums, const Quantized *matrix, const char *at,
                                 const Activations *x, long rows, int bits, int sub_block) {
    const long offset = sub_block == 32 ? MINIMUM : sub_block ? CENTRE : matrix->offset;
    const long groups = matrix->block / GROUP;
    const int halves = sub_block == 16 ? 2 : 1;
    const vec *last = sums + rows;
    for (long r = 0; r < rows; r++) sums[r] = splat(0);
    for (const char *end = at + matrix->strip_bytes; at < end;) {
        Scaling block = read_block(&at, offset, bits);
        for (long group = 0; group < groups; group++, x += rows, at += bits * LANES * 4) {
            EACH(i, CEIL_DIV(bits * LANES * 4 + 4 * LANES, 64))
                __builtin_prefetch(at + PREFETCH_BYTES + 64 * i);
            Scaling scalings[2];
            EACH(h, halves) scalings[h] = read_sub_block(&at, block, offset, bits, sub_block);
            words codes[STEPS];
            EACH(step, STEPS) codes[step] = unpack(at, step, bits);
            const Activations *row = x;
            vec *sum = sums;
            /* The odd rows go first: after the loop, compilers keep a copy of the codes for them. */
            if (rows & 1) add_group(sum++, codes, scalings, row++, 1, halves, bits);
            if (rows & 2) add_group(sum, codes, scalings, row, 2, halves, bits), sum += 2, row += 2;
            for (; sum < last; sum += ROWS_AT_ONCE, row += ROWS_AT_ONCE)
                add_group(sum, codes, scalings, row, ROWS_AT_ONCE, halves, bits);
        }
    }
}

#define WIDTHS(X, sub_block) X(4, sub_block) X(5, sub_block) X(6, sub_block) X(8, sub_block)
#define FORMATS(X) WIDTHS(X, 0) WIDTHS(X, 32) X(6, 16)
#define DEFINE_STRIP(bits, sub_block)                                                            \
    static void strip_##bits##_##sub_block(vec *sums, const Quantized *matrix, const char *at,   \
                                           const Activations *x, long rows) {                    \
        vec sum; /* of a single row, which keeps it in a register */                             \
        if (rows > 1) multiply_strip_fixed(sums, matrix, at, x, rows, bits, sub_block);          \
        else multiply_strip_fixed(&sum, matrix, at, x, 1, bits, sub_block), *sums = sum;         \
    }
#define STRIP_ENTRY(bits, sub_block) [bits][sub_block / 16] = strip_##bits##_##sub_block,
FORMATS(DEFINE_STRIP)

/* sums[r] = the strip times row r. There must be a row. */
INLINE void multiply_strip(vec *sums, const Quantized *matrix, long strip, const Activations *x,
                           long rows) {
    static void (*const formats[9][3])(vec *, const Quantized *, const char *, const Activations *,
                                       long) = {FORMATS(STRIP_ENTRY)};
    const char *at = matrix->strips + strip * matrix->strip_bytes;
    formats[matrix->bits][matrix->sub_block / 16](sums, matrix, at, x, rows);
}
