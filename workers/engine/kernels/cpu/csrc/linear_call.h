/* What linear layers share, whatever their weights: the call, the activation and the output. */
#pragma once
#include "strips.h"

#define MAX_PARTS 3

/* A layer with an activation is gated. */
enum { NO_ACTIVATION, SILU, GELU_TANH, CLAMPED_SILU };

/* Each is the gate times a sigmoid, since (1 + tanh z) / 2 is the sigmoid of 2z. */
INLINE vec activate(vec gate, vec up, long activation) {
    if (activation == CLAMPED_SILU) {
        gate = choose(gate > 7.0f, splat(7), gate);
        up = choose(up > 7.0f, splat(7), choose(up < -7.0f, splat(-7), up)) + 1.0f;
    }
    vec z = gate;
    if (activation == CLAMPED_SILU) z *= 1.702f;
    if (activation == GELU_TANH) z *= 1.59576912f + 0.0713548163f * gate * gate;
    return gate / (1.0f + exponential(-z)) * up;
}

typedef struct {
    const word *weights; /* dense ones, or NULL */
    const float *bias;   /* in the order of the panels or parts, or NULL */
    long inputs, outputs, bf16, activation;
    /* Quantized weights: matrices whose outputs follow each other, or the gate and the up. */
    const Quantized *parts;
    long part_count;
} Linear;

typedef struct {
    const Linear *layer;
    const float *x, *norm;
    float eps, *out;
    long rows, add;
    const int32_t *sources; /* which row of `x` each row is, or NULL for its own */
} LinearCall;

/* A call runs in two parallel loops: one stages its rows, and one multiplies them. */
enum { STAGING, MULTIPLYING };

/* What a call needs: each loop's items, and memory for its staged rows. */
typedef struct { long items[2], bytes; } Work;

INLINE const float *input_row(const LinearCall *call, long row) {
    return call->x + (call->sources ? call->sources[row] : row) * call->layer->inputs;
}

/* Write the outputs from `column` on, but none from `end` on. */
INLINE void put(const LinearCall *call, long row, long column, long end, vec value) {
    long room = end - column;
    if (room <= 0) return;
    float *to = call->out + row * call->layer->outputs + column;
    if (call->add) value += load_some(to, room, 0);
    store_some(to, value, room);
}
