/* The one inner loop: a few rows times a few vectors of columns, with the sums in registers.

   Weights, keys and values are all stored for it. A step along the shared dimension is one 32-bit
   word a column: a float, or two neighbouring bfloat16. A pair is what vdpbf16ps takes, and
   elsewhere a shift and a mask widen it with no shuffle.

   Each sum is one chain in the order of the steps, whatever the tile's shape. So a token's result
   does not depend on what shares its batch. */
#pragma once
#include "vector.h"

#ifndef PAIR_DOT
#define PAIR_DOT 0
#endif

/* Two vectors a row fill the registers. Few rows take four, or they wait on their own sums. */
#define TILE_ROWS (LANES == 16 ? 8 : LANES == 8 ? 6 : 4)
#define FEW_ROWS (TILE_ROWS / 2)
/* Few rows wait on memory, and one core gets up to a quarter more from it in four streams than in
   one. Many rows wait on arithmetic, so they spend only a fetch for each cache line. */
#define STREAMS(vecs) ((vecs) == 4 ? 4 : CEIL_DIV((vecs) * LANES, 16))
/* With AVX-512, few rows gain a tenth by fetching only so many words ahead in their own two panels:
   the weights then wait in the L1 cache, and memory is busy until a thread's last step. */
#define NEAR_LEAD (LANES == 16 ? 1024 : 0)

typedef struct {
    const float *rows; /* as `stage` leaves them */
    long row_stride;
    const word *columns[4];
    long column_stride, steps;
    /* For KV: the sums are scaled, and their rows are so far apart. Those of weights are Sums. */
    long out_stride;
    float scale;
    /* For KV: when set, the steps run through these pages, `page_steps` in each, and the sums
       go on from what the output holds. */
    const int32_t *pages;
    long page_words, page_steps;
    /* For KV: what lies so many words after each column is needed next, and is fetched behind the
       sums. Fetching whole pages at once is slower than not fetching them. */
    long lead;
    /* For weights: what is needed next, fetched in streams that are `ahead_gap` bytes apart, each
       moving on `ahead_stride` bytes a step. */
    const char *ahead;
    long ahead_gap, ahead_stride;
} Tile;

typedef vec Sums[TILE_ROWS][4];

INLINE long steps_for(long size, long bf16) { return bf16 ? CEIL_DIV(size, 2) : size; }

/* The room that an even number of a row's elements take. */
INLINE long staged_floats(long size, long bf16) { return bf16 && PAIR_DOT ? size / 2 : size; }

/* Put a vector in a tile's row, from element `at` on. It may have come from there. */
INLINE void stage_vector(float *row, long at, vec x, long bf16) {
    if (!bf16 || !PAIR_DOT) {
        AT(row + at) = x;
        return;
    }
#ifdef __AVX512BF16__
    __m256bh narrow = _mm512_cvtneps_pbh((__m512)x);
#else
    uint16_t narrow[LANES];
    for (int i = 0; i < LANES; i++) narrow[i] = to_bf16(x[i]);
#endif
    memcpy((half *)row + at, &narrow, sizeof narrow);
}

/* Make `size` floats a tile's row, which has room for whole vectors. It may be `x` itself. */
INLINE void stage(float *row, const float *x, long size, long bf16) {
    for (long i = 0; i < size; i += LANES) stage_vector(row, i, load_some(x + i, size - i, 0), bf16);
}

INLINE vec first_of(words pairs) { return (vec)(pairs << 16); }
INLINE vec second_of(words pairs) {
    /* Read from memory each time: AVX2 has no register to spare for it. */
    static const _Alignas(64) uint32_t mask[16] = {[0 ... 15] = 0xffff0000u};
    return (vec)(pairs & *(const volatile words *)mask);
}

/* Add the dot products of bfloat16 pairs to `sum`. The second form lets a machine without the
   instruction test everything around it. */
INLINE vec pair_dot(vec sum, words a, words b) {
#ifdef __AVX512BF16__
    return (vec)_mm512_dpbf16_ps((__m512)sum, (__m512bh)a, (__m512bh)b);
#else
    return sum + second_of(a) * second_of(b) + first_of(a) * first_of(b);
#endif
}

/* Rows are reached from a pointer to every third, as x86 scales an index by 1 or 2 for free.
   OPAQUE keeps the compiler from working out a pointer a row, for which it has no registers. */
#define ROW(r) ((const float *)(thirds[(r) / 3] + (r) % 3 * row_bytes))
#define OPAQUE(variable) __asm__ volatile("" : "+r"(variable))

/* One element of each row times the columns, which `widen` takes from their words. Whichever are
   fewer, the rows or the columns, are held in registers while the others pass. */
#define ACCUMULATE(widen, element)                                                \
    if (rows < vecs) {                                                            \
        vec x[4];                                                                 \
        EACH(r, rows) x[r] = splat(ROW(r)[element]);                              \
        EACH(v, vecs) {                                                           \
            vec column = widen(*(const words *)(tile->columns[v] + at));          \
            EACH(r, rows) sums[r][v] += x[r] * column;                            \
        }                                                                         \
    } else {                                                                      \
        vec column[4];                                                            \
        EACH(v, vecs) column[v] = widen(*(const words *)(tile->columns[v] + at)); \
        EACH(r, rows) {                                                           \
            vec x = splat(ROW(r)[element]);                                       \
            EACH(v, vecs) sums[r][v] += x * column[v];                            \
        }                                                                         \
    }

INLINE void multiply_fixed(float *out, const Tile *given, int rows, int vecs, int bf16, int kv) {
    const Tile copy = *given, *tile = &copy;
    long row_bytes = tile->row_stride * sizeof(float);
    const char *ahead = tile->ahead, *thirds[3];
    EACH(i, 3) thirds[i] = (const char *)tile->rows + 3 * i * row_bytes;
    Sums sums;
    EACH(r, rows) EACH(v, vecs) sums[r][v] = splat(0);
    const float *before = out;
    if (kv && tile->pages) EACH(r, rows) {
        OPAQUE(before);
        EACH(v, vecs) sums[r][v] = AT(before + v * LANES);
        before += tile->out_stride;
    }
    for (long page = 0, left = tile->steps; left > 0; page++) {
        long steps = kv && tile->pages ? MIN(left, tile->page_steps) : left;
        long at = kv && tile->pages ? tile->pages[page] * tile->page_words : 0;
        left -= steps;
        for (; steps; steps--, at += tile->column_stride, ahead += tile->ahead_stride) {
            if (kv) EACH(v, vecs) {
                if (v * LANES % 16 == 0) __builtin_prefetch(tile->columns[v] + at + tile->lead, 0, 2);
            } else if (NEAR_LEAD && vecs == 4) {
                long panel_words = tile->steps * tile->column_stride, next = at + NEAR_LEAD;
                if (next >= panel_words) next += panel_words; /* in the next two panels */
                EACH(v, vecs) __builtin_prefetch(tile->columns[v] + next);
            } else EACH(stream, STREAMS(vecs)) {
                /* Many rows need the L1 cache for themselves, so their weights stop in L2. */
                if (vecs == 4) __builtin_prefetch(ahead + stream * tile->ahead_gap, 0, 3);
                else __builtin_prefetch(ahead + stream * tile->ahead_gap, 0, 2);
            }
            OPAQUE(row_bytes);
            if (!bf16) {
                ACCUMULATE((vec), 0)
            } else if (PAIR_DOT) {
                EACH(r, rows) {
                    words pair = *(const word *)ROW(r) + (words){0};
                    EACH(v, vecs)
                        sums[r][v] =
                            pair_dot(sums[r][v], pair, *(const words *)(tile->columns[v] + at));
                }
            } else {
                ACCUMULATE(first_of, 0)
                OPAQUE(at); /* Load the words again: kept, they would push sums out of registers. */
                ACCUMULATE(second_of, 1)
            }
            EACH(i, CEIL_DIV(rows, 3)) {
                thirds[i] += bf16 && !PAIR_DOT ? 8 : 4;
                OPAQUE(thirds[i]);
            }
        }
    }
    EACH(r, rows) {
        EACH(v, vecs) AT(out + v * LANES) = sums[r][v] * (kv ? given->scale : 1);
        out += kv ? tile->out_stride : 4 * LANES;
    }
}

/* Each shape is a function of its own, so its loops unroll and it has all the registers. */
#define SHAPES(X, kv)                                                                          \
    X(1, 4, kv) X(2, 4, kv) X(3, 4, kv) X(4, 4, kv) X(1, 2, kv) X(2, 2, kv) X(3, 2, kv) X(4, 2, kv) \
    X(5, 2, kv) X(6, 2, kv) X(7, 2, kv) X(8, 2, kv)
#define DEFINE_AS(name, rows, vecs, bf16, kv)                                                 \
    static void name(float *out, const Tile *tile) {                                          \
        if (rows <= (vecs == 4 ? FEW_ROWS : TILE_ROWS))                                       \
            multiply_fixed(out, tile, rows, vecs, bf16, kv);                                  \
    }
#define DEFINE(r, v, kv) \
    DEFINE_AS(f32_##kv##_##r##_##v, r, v, 0, kv) DEFINE_AS(bf16_##kv##_##r##_##v, r, v, 1, kv)
#define ENTRY(r, v, kv) [kv][r][v / 4] = {f32_##kv##_##r##_##v, bf16_##kv##_##r##_##v},

enum { WEIGHTS, KV };
SHAPES(DEFINE, WEIGHTS)
SHAPES(DEFINE, KV)

/* Multiply a tile of WEIGHTS or of KV. `vecs` is 2, or 4 for at most FEW_ROWS. */
INLINE void multiply(float *out, const Tile *tile, long rows, long vecs, long bf16, int kind) {
    static void (*const shapes[2][9][2][2])(float *, const Tile *) = {SHAPES(ENTRY, WEIGHTS)
                                                                      SHAPES(ENTRY, KV)};
    shapes[kind][rows][vecs / 4][bf16](out, tile);
}
