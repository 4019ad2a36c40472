/* Sampling a token from logits without sorting them. kernels/sampling.py explains the method. */
#pragma once
#include "threads.h"

#define SAMPLE_BLOCK 256

typedef struct {
    double temperature, top_p, min_p;
    int64_t top_k; /* applied already */
    uint64_t seed, index;
} SamplingParams;

typedef struct {
    const float *logits;
    const SamplingParams *params;
    int64_t *tokens;
    float *scratch;
    long vocabulary, stride;
} SampleCall;

/* SplitMix64, as in sampling.py. */
static uint64_t mix(uint64_t seed, uint64_t number) {
    uint64_t z = seed + (number + 1) * 0x9e3779b97f4a7c15u;
    z = (z ^ z >> 30) * 0xbf58476d1ce4e5b9u;
    z = (z ^ z >> 27) * 0x94d049bb133111ebu;
    return z ^ z >> 31;
}

INLINE double uniform(uint64_t seed, uint64_t turn) { return (mix(seed, turn) >> 11) * 0x1p-53; }

/* Sum each block's weights above `floor`. Returns the total. */
static double sum_blocks(float *sums, const float *weights, long blocks, float floor) {
    double total = 0;
    for (long block = 0; block < blocks; block++) {
        vec sum = {0};
        for (long i = 0; i < SAMPLE_BLOCK; i += LANES) {
            vec v = AT(weights + block * SAMPLE_BLOCK + i);
            sum += choose(v > floor, v, splat(0));
        }
        total += sums[block] = sum_of(sum);
    }
    return total;
}

/* Find the index at which the running sum of the weights above `floor` passes `target`. */
static long pick(const float *weights, long count, float floor, double target) {
    long chosen = 0;
    for (long i = 0; i < count && target >= 0; i++)
        if (weights[i] > floor) chosen = i, target -= weights[i];
    return chosen;
}

static long sample_token(const float *logits, long size, SamplingParams params, float *weights) {
    vec largest = splat(-INFINITY), broken = {0};
    for (long i = 0; i < size; i += LANES) {
        vec v = load_some(logits + i, size - i, -INFINITY);
        largest = larger(v, largest);
        broken = choose(v != v, v, broken);
    }
    float max = max_of(largest);
    if (!isfinite(max + sum_of(broken))) return -1;
    if (params.temperature == 0) {
        long token = 0;
        while (logits[token] != max) token++;
        return token;
    }
    long blocks = CEIL_DIV(size, SAMPLE_BLOCK);
    float *sums = weights + blocks * SAMPLE_BLOCK, inv_temp = 1 / params.temperature;
    for (long i = 0; i < blocks * SAMPLE_BLOCK; i += LANES)
        AT(weights + i) =
            exponential((load_some(logits + i, size - i, -INFINITY) - max) * inv_temp);
    double total = sum_blocks(sums, weights, blocks, 0), nucleus = params.top_p * total;
    float floor = nextafterf(params.min_p, 0);
    if (floor > 0) total = sum_blocks(sums, weights, blocks, floor);
    uint64_t seed = mix(params.seed, params.index);
    for (long turn = 0;; turn += 2) {
        long block = pick(sums, blocks, 0, uniform(seed, turn) * total);
        double target = uniform(seed, turn + 1) * sums[block];
        long first = block * SAMPLE_BLOCK;
        long token = first + pick(weights + first, SAMPLE_BLOCK, floor, target);
        if (params.top_p >= 1) return token;
        floor = weights[token];
        total = sum_blocks(sums, weights, blocks, floor);
        if (total == 0 || total < nucleus) return token;
    }
}

static void sample_row(const void *context, long row, int thread) {
    const SampleCall *call = context;
    call->tokens[row] = sample_token(call->logits + row * call->vocabulary, call->vocabulary,
                                     call->params[row], call->scratch + thread * call->stride);
}
