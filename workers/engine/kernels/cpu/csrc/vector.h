/* Vectors of LANES floats. The compiler's vector extension maps them to each instruction set,
   so every set runs the same source. */
#pragma once
#include <math.h>
#include <stdint.h>
#include <string.h>

#ifdef __AVX2__
#include <immintrin.h>
#endif

#define INLINE static inline __attribute__((always_inline))
#define EXPORT __attribute__((visibility("default")))
#define MIN(a, b) ((a) < (b) ? (a) : (b))
#define MAX(a, b) ((a) > (b) ? (a) : (b))
#define CEIL_DIV(a, b) (((a) + (b) - 1) / (b))
#define ROUND_UP(a, b) (CEIL_DIV(a, b) * (b))
#define EACH(i, count) _Pragma("GCC unroll 8") for (int i = 0; i < (count); i++)

typedef float vec __attribute__((vector_size(LANES * 4), aligned(4), may_alias));
typedef int32_t ints __attribute__((vector_size(LANES * 4), aligned(4), may_alias));
typedef uint32_t words __attribute__((vector_size(LANES * 4), aligned(4), may_alias));
typedef uint32_t word __attribute__((may_alias));
typedef uint16_t half __attribute__((may_alias));

#define AT(pointer) (*(vec *)(pointer))

/* Subtracting zero, unlike adding it, changes no float, so only the broadcast is left. */
INLINE vec splat(float x) { return x - (vec){0}; }
INLINE vec choose(ints mask, vec yes, vec no) {
    return (vec)((mask & (ints)yes) | (~mask & (ints)no));
}
INLINE vec larger(vec a, vec b) {
#if defined(__AVX512F__) && LANES == 16
    return _mm512_max_ps(a, b); /* the same, NaN too, in half the time */
#else
    return choose(a > b, a, b);
#endif
}

INLINE ints lane_numbers(void) {
    static const int32_t numbers[16] = {0, 1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11, 12, 13, 14, 15};
    return *(const ints *)numbers;
}

INLINE float sum_of(vec v) {
    float sum = 0;
    for (int i = 0; i < LANES; i++) sum += v[i];
    return sum;
}

INLINE float max_of(vec v) {
    float max = v[0];
    for (int i = 1; i < LANES; i++) max = MAX(max, v[i]);
    return max;
}

/* The first `count` floats at `from`, with `fill` in any lanes after them. */
INLINE vec load_some(const float *from, long count, float fill) {
    if (count >= LANES) return AT(from);
    vec v = splat(fill);
    for (int i = 0; i < count; i++) v[i] = from[i];
    return v;
}

INLINE void store_some(float *to, vec v, long count) {
    if (count >= LANES) AT(to) = v;
    else for (int i = 0; i < count; i++) to[i] = v[i];
}

/* e^x = 2^n * e^r with |r| <= ln(2) / 2, where a Taylor series reaches float precision.
   Results under 1e-30 are zero: denormal floats are very slow, and a masked score must give 0.
   It is a long chain, so where there are registers for them, a few vectors take turns. */
#define EXPONENTIALS (LANES == 16 ? 4 : 1)
INLINE void exponentials(vec *x, int count) {
    const float rounder = 12582912.0f; /* 1.5 * 2^23: adding it leaves an integer in the low bits */
    const float terms[] = {1.0f / 120, 1.0f / 24, 1.0f / 6, 0.5f, 1, 1};
    vec r[EXPONENTIALS], shifted[EXPONENTIALS], series[EXPONENTIALS];
    EACH(i, count) r[i] = choose(x[i] > 88.0f, splat(88.0f), x[i]);
    EACH(i, count) shifted[i] = r[i] * 1.44269504f + rounder;
    EACH(i, count) {
        vec n = shifted[i] - rounder;
        r[i] = r[i] - n * 0.693359375f + n * 2.12194440e-4f;
    }
    EACH(i, count) series[i] = r[i] * (1.0f / 5040) + 1.0f / 720;
    EACH(term, 6) EACH(i, count) series[i] = series[i] * r[i] + terms[term];
    EACH(i, count) {
        vec power = (vec)(((words)shifted[i] + 127) << 23);
        x[i] = choose(x[i] < -69.0f, splat(0), series[i] * power);
    }
}

INLINE vec exponential(vec x) {
    exponentials(&x, 1);
    return x;
}

/* Round to the nearest bfloat16, ties to even. */
INLINE uint16_t to_bf16(float x) {
    uint32_t bits;
    memcpy(&bits, &x, 4);
    return x != x ? 0x7fc0 : (bits + 0x7fff + ((bits >> 16) & 1)) >> 16;
}

static void rms_norm(float *out, const float *x, const float *weight, long size, float eps) {
    vec squares = {0};
    for (long i = 0; i < size; i += LANES) {
        vec v = load_some(x + i, size - i, 0);
        squares += v * v;
    }
    float scale = 1 / sqrtf(sum_of(squares) / size + eps);
    for (long i = 0; i < size; i++) out[i] = x[i] * scale * weight[i];
}
