/* Dot products of bytes, and the conversions around them: all that differs between instruction
   sets where weights are quantized.

   A vector of codes has four neighbouring inputs for each of LANES columns. It is multiplied by
   the same four activations in every column, so no sum ever crosses lanes. */
#pragma once
#include "vector.h"

#ifdef __ARM_NEON
#include <arm_neon.h>
#endif

#ifndef VNNI
#define VNNI 0
#endif

typedef int16_t shorts __attribute__((vector_size(LANES * 4)));
typedef uint16_t ushorts __attribute__((vector_size(LANES * 4)));

#if defined(__AVX512BW__)
#define X86(name) _mm512_##name
typedef __m512i native;
#elif defined(__AVX2__)
#define X86(name) _mm256_##name
typedef __m256i native;
#endif

#define ROWS_AT_ONCE 4

/* Whether products are summed straight into 32 bits. Otherwise they pass through 16. */
#if VNNI || defined(__ARM_FEATURE_DOTPROD)
#define WIDE_SUMS 1
#else
#define WIDE_SUMS 0
#endif

/* Only x86 multiplies unsigned bytes. Elsewhere 8-bit codes are kept less this. */
#if defined(X86) || VNNI
#define BYTE_BIAS 0
#else
#define BYTE_BIAS 128
#endif

/* Whether two products of 8-bit codes overflow 16 bits if their activations add up to over 128. */
#define PAIRS_SATURATE (!WIDE_SUMS && !BYTE_BIAS)

/* Keep a sum where it is: reordered, its terms would push the codes out of their registers. */
#if defined(X86)
#define SETTLE(sum) __asm__("" : "+v"(sum))
#else
#define SETTLE(sum)
#endif

INLINE words four_inputs(const int8_t *x, int step) { return ((const word *)x)[step] + (words){0}; }

/* The products of neighbouring bytes, added in twos. Codes of 128 or more are as BYTE_BIAS says. */
INLINE shorts byte_products(words codes, words x) {
#if defined(X86)
    return (shorts)X86(maddubs_epi16)((native)codes, (native)x);
#else
    shorts even = ((shorts)((ushorts)codes << 8) >> 8) * ((shorts)((ushorts)x << 8) >> 8);
    return even + ((shorts)codes >> 8) * ((shorts)x >> 8);
#endif
}

INLINE ints add_pairs(shorts sums) {
#if defined(X86)
    return (ints)X86(madd_epi16)((native)sums, X86(set1_epi16)(1));
#else
    return ((ints)((words)sums << 16) >> 16) + ((ints)sums >> 16);
#endif
}

/* For each column, `steps` vectors of codes times 4 * `steps` activations of each of a few rows.
   `steps` is 4 or 8. The rows take turns, so that none waits for its own sum. */
INLINE void dots(ints *sums, const words *codes, const int8_t **x, int rows, int steps, int bits) {
    EACH(r, rows) sums[r] = (ints){0};
#if defined(__ARM_FEATURE_DOTPROD) && !VNNI
#define DOT_LANE(lane)                                                                   \
    EACH(r, rows) sums[r] = (ints)vdotq_laneq_s32(                                       \
        (int32x4_t)sums[r], (int8x16_t)codes[4 * i + lane], vld1q_s8(x[r] + 16 * i), lane);
    EACH(i, steps / 4) { DOT_LANE(0) DOT_LANE(1) DOT_LANE(2) DOT_LANE(3) }
#elif VNNI && defined(__AVX512VNNI__)
    EACH(i, steps) EACH(r, rows) sums[r] =
        (ints)_mm512_dpbusd_epi32((native)sums[r], (native)codes[i], (native)four_inputs(x[r], i));
#elif VNNI /* What the instruction does, so that a machine without it can test all around it. */
    for (int i = 0; i < 4 * steps; i++)
        EACH(r, rows) sums[r] += (ints)(codes[i / 4] >> i % 4 * 8 & 255) * (int32_t)x[r][i];
#else
    /* So many steps' products fit in 16 bits. */
    int run = MIN(steps, bits == 8 ? 1 : 128 >> bits);
    EACH(i, steps / run) {
        shorts narrow[ROWS_AT_ONCE] = {0};
        EACH(j, run) EACH(r, rows) {
            int step = i * run + j;
            narrow[r] += byte_products(codes[step], four_inputs(x[r], step));
            SETTLE(narrow[r]);
        }
        EACH(r, rows) {
            sums[r] += add_pairs(narrow[r]);
            SETTLE(sums[r]);
        }
    }
#endif
}

/* What takes their centre from 6-bit codes that multiply these 16 activations: the sums start at it. */
INLINE word centring_start(const int32_t *x) {
    int32_t __attribute__((vector_size(16))) steps[4], sums;
    memcpy(steps, x, sizeof steps);
    sums = -32 * (steps[0] + steps[1] + steps[2] + steps[3]);
    word low = sums[0] + sums[1], high = sums[2] + sums[3];
    return WIDE_SUMS ? low + high : (low & 0xffff) | high << 16;
}

/* `dots` for four steps of 6-bit codes, less their centre. Such a sum fits in 16 bits, though it
   may wrap on its way there. */
INLINE void centred_dots(ints *sums, const words *codes, const int8_t **x, const word *starts,
                         int rows) {
#if WIDE_SUMS
    dots(sums, codes, x, rows, 4, 6);
    EACH(r, rows) sums[r] += (int32_t)starts[r];
#else
    ushorts narrow[ROWS_AT_ONCE];
    EACH(r, rows) narrow[r] = (ushorts)(starts[r] + (words){0});
    EACH(step, 4) EACH(r, rows) {
        narrow[r] += (ushorts)byte_products(codes[step], four_inputs(x[r], step));
        SETTLE(narrow[r]);
    }
    EACH(r, rows) sums[r] = add_pairs((shorts)narrow[r]);
#endif
}

/* a * b + c, rounded the same way wherever it is inlined. */
INLINE vec multiply_add(vec a, vec b, vec c) {
#if defined(X86)
    return X86(fmadd_ps)(a, b, c);
#elif defined(__aarch64__) && LANES == 4
    return (vec)vfmaq_f32((float32x4_t)c, (float32x4_t)a, (float32x4_t)b);
#else
    return a * b + c;
#endif
}

INLINE vec to_floats(ints values) { return __builtin_convertvector(values, vec); }

/* LANES signed bytes, as floats. */
INLINE vec load_bytes(const char *from) {
#if defined(__AVX512BW__)
    return to_floats((ints)_mm512_cvtepi8_epi32(_mm_loadu_si128((const void *)from)));
#elif defined(__AVX2__)
    return to_floats((ints)_mm256_cvtepi8_epi32(_mm_loadl_epi64((const void *)from)));
#else
    ints values = {0};
    for (int i = 0; i < LANES; i++) values[i] = ((const int8_t *)from)[i];
    return to_floats(values);
#endif
}

/* LANES finite float16, as floats. */
INLINE vec load_halves(const char *from) {
#if defined(__AVX512BW__)
    return _mm512_cvtph_ps(_mm256_loadu_si256((const void *)from));
#elif defined(__AVX2__)
    return _mm256_cvtph_ps(_mm_loadu_si128((const void *)from));
#elif defined(__aarch64__) && LANES == 4
    return (vec)vcvt_f32_f16(vreinterpret_f16_u16(vld1_u16((const uint16_t *)from)));
#else
    words bits = {0};
    for (int i = 0; i < LANES; i++) bits[i] = ((const half *)from)[i];
    vec size = (vec)((bits & 0x7fff) << 13) * 0x1p112f;
    return (vec)((words)size | (bits & 0x8000) << 16);
#endif
}
