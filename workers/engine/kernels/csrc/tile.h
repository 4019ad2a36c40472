/* The one inner loop: a few rows times a few vectors of columns, with the sums in registers.

   Weights, keys and values are all stored for it. A step along the shared dimension is one 32-bit
   word a column: a float, or two neighbouring bfloat16. A pair is what vdpbf16ps takes, and
   elsewhere a shift and a mask widen it with no shuffle.

   Each sum is one chain in the order of the steps, whatever the tile's shape. So a token's result
   does not depend on what shares its batch. */
#pragma once
#include "vector.h"

#ifdef __AVX512BF16__
#include <immintrin.h>
#endif

/* Two vectors a row fill the registers. Few rows take four, or they would wait on their own sums. */
#define TILE_ROWS (LANES == 16 ? 8 : LANES == 8 ? 6 : 4)
#define FEW_ROWS (TILE_ROWS / 2)

typedef struct {
    const float *rows; /* as `stage` leaves them */
    long row_stride;
    const word *columns[4];
    long column_stride, steps;
    /* When set, the steps run through these pages, `page_steps` in each. */
    const int32_t *pages;
    long page_words, page_steps;
    /* Memory that the caller needs next, fetched `ahead_stride` bytes a step behind the sums. */
    const char *ahead;
    long ahead_stride;
} Tile;

typedef vec Sums[TILE_ROWS][4];

INLINE long steps_for(long size, long bf16) { return bf16 ? CEIL_DIV(size, 2) : size; }

/* Make `size` floats ready to be a tile's row, in place. There must be room for one more. */
INLINE void stage(float *row, long size, long bf16) {
    if (!bf16) return;
    if (size % 2) row[size] = 0;
#ifdef PAIR_DOT
    for (long i = 0; i < size; i += 64) {
        uint16_t narrow[64];
        long count = MIN(64, ROUND_UP(size, 2) - i);
        for (long j = 0; j < count; j++) narrow[j] = to_bf16(row[i + j]);
        memcpy((half *)row + i, narrow, count * 2);
    }
#endif
}

INLINE vec first_of(words pairs) { return (vec)(pairs << 16); }
INLINE vec second_of(words pairs) { return (vec)(pairs & 0xffff0000u); }

/* The second form lets a machine without the instruction test everything around it. */
INLINE vec pair_dot(vec sum, words a, words b) {
#ifdef __AVX512BF16__
    return (vec)_mm512_dpbf16_ps((__m512)sum, (__m512bh)a, (__m512bh)b);
#else
    return sum + second_of(a) * second_of(b) + first_of(a) * first_of(b);
#endif
}

#define EACH(i, count) _Pragma("GCC unroll 8") for (int i = 0; i < (count); i++)

/* One element of each row times the columns, which `widen` takes from their words. */
#define ACCUMULATE(widen, element)                                                \
    {                                                                             \
        vec column[4];                                                            \
        EACH(v, vecs) column[v] = widen(*(const words *)(tile->columns[v] + at)); \
        EACH(r, rows) {                                                           \
            vec x = splat(row[r * row_stride + element]);                         \
            EACH(v, vecs) sums[r][v] += x * column[v];                            \
        }                                                                         \
    }

INLINE void multiply_fixed(Sums out, const Tile *given, int rows, int vecs, int bf16) {
    const Tile copy = *given, *tile = &copy;
    const long row_stride = tile->row_stride;
    const float *row = tile->rows;
    const char *ahead = tile->ahead;
    Sums sums;
    EACH(r, rows) EACH(v, vecs) sums[r][v] = splat(0);
    for (long page = 0, left = tile->steps; left > 0; page++) {
        long steps = tile->pages ? MIN(left, tile->page_steps) : left;
        long at = tile->pages ? tile->pages[page] * tile->page_words : 0;
        left -= steps;
        for (; steps; steps--, at += tile->column_stride, ahead += tile->ahead_stride) {
            __builtin_prefetch(ahead, 0, 2);
            if (vecs * LANES > 16) __builtin_prefetch(ahead + 64, 0, 2);
            if (vecs * LANES > 32) EACH(line, 2) __builtin_prefetch(ahead + 128 + 64 * line, 0, 2);
            if (!bf16) {
                ACCUMULATE((vec), 0)
                row++;
                continue;
            }
#ifdef PAIR_DOT
            EACH(r, rows) {
                words pair = ((const word *)row)[r * row_stride] + (words){0};
                EACH(v, vecs)
                    sums[r][v] = pair_dot(sums[r][v], pair, *(const words *)(tile->columns[v] + at));
            }
            row++;
#else
            ACCUMULATE(first_of, 0)
            /* Load the words again: kept in registers, they would push the sums out. */
            __asm__ volatile("" : "+r"(at));
            ACCUMULATE(second_of, 1)
            row += 2;
#endif
        }
    }
    EACH(r, rows) EACH(v, vecs) out[r][v] = sums[r][v];
}

#define SHAPE(r, v)                                      \
    if (r <= (v == 4 ? FEW_ROWS : TILE_ROWS) && rows == r && vecs == v) { \
        if (bf16) multiply_fixed(out, tile, r, v, 1);    \
        else multiply_fixed(out, tile, r, v, 0);         \
    }

/* `vecs` is 2, or 4 for at most FEW_ROWS. Each shape is compiled apart, with its loops unrolled. */
static void multiply(Sums out, const Tile *tile, long rows, long vecs, long bf16) {
    SHAPE(1, 4) SHAPE(2, 4) SHAPE(3, 4) SHAPE(4, 4)
    SHAPE(1, 2) SHAPE(2, 2) SHAPE(3, 2) SHAPE(4, 2) SHAPE(5, 2) SHAPE(6, 2) SHAPE(7, 2) SHAPE(8, 2)
}
