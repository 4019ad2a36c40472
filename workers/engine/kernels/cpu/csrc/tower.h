/* What a vision tower needs beyond linear layers. */
#pragma once
#include "attention.h"
#include "linear_call.h"

#define FLOATS_TO_ACTIVATE 4096

typedef struct {
    float *x;
    long count;
} GeluCall;

static void activate_floats(const void *context, long item, int thread) {
    const GeluCall *call = context;
    long end = MIN(call->count, (item + 1) * FLOATS_TO_ACTIVATE);
    for (long i = item * FLOATS_TO_ACTIVATE; i < end; i += LANES) {
        vec x = load_some(call->x + i, end - i, 0);
        store_some(call->x + i, activate(x, splat(1), GELU_TANH), end - i);
    }
}

static int apply_gelu(float *x, long count) {
    parallel(CEIL_DIV(count, FLOATS_TO_ACTIVATE), activate_floats, &(GeluCall){x, count});
    return 1;
}

typedef struct {
    const float *x, *weight, *bias;
    float *out, eps;
    long width;
} LayerNormCall;

static void norm_row(const void *context, long row, int thread) {
    const LayerNormCall *call = context;
    long width = call->width;
    const float *x = call->x + row * width;
    vec sum = {0}, squares = {0};
    for (long i = 0; i < width; i += LANES) sum += load_some(x + i, width - i, 0);
    float mean = sum_of(sum) / width;
    for (long i = 0; i < width; i += LANES) {
        vec centred = load_some(x + i, width - i, mean) - mean;
        squares += centred * centred;
    }
    float factor = 1 / sqrtf(sum_of(squares) / width + call->eps);
    for (long i = 0, left = width; left > 0; i += LANES, left -= LANES) {
        vec normed = (load_some(x + i, left, 0) - mean) * factor;
        normed = normed * load_some(call->weight + i, left, 0) + load_some(call->bias + i, left, 0);
        store_some(call->out + row * width + i, normed, left);
    }
}

static int norm_rows(LayerNormCall call, long rows) {
    parallel(rows, norm_row, &call);
    return 1;
}

typedef struct {
    const KvLayer *kv;
    const float *k, *v;
    long tokens;
} StoreCall;

static void store_page(const void *context, long page, int thread) {
    const StoreCall *call = context;
    const KvLayer *kv = call->kv;
    for (long head = 0; head < kv->kv_heads; head++)
        for (long slot = page * PAGE; slot < MIN(call->tokens, (page + 1) * PAGE); slot++) {
            long at = slot * kv->kv_heads + head;
            write_kv(kv, slot, head, call->k + at * kv->key_size, call->v + at * kv->value_size);
        }
}

/* Write the keys and values of so many tokens into the pool's first pages. */
static int store_tokens(const KvLayer *kv, long tokens, const float *k, const float *v) {
    parallel(CEIL_DIV(tokens, PAGE), store_page, &(StoreCall){kv, k, v, tokens});
    return 1;
}

/* Let each of up to `tokens` rows attend to all those tokens. Returns 0 when out of memory. */
static int attend_to_tokens(const KvLayer *kv, const Attention *options, const int32_t *pages,
                            long tokens, const float *q, long rows, float *out) {
    static Scratch scratch;
    int32_t *horizons = reserve(&scratch, rows * sizeof *horizons);
    if (!horizons) return 0;
    for (long row = 0; row < rows; row++) horizons[row] = tokens - 1;
    Batch batch = {&(Span){0, rows, tokens - rows, 0}, pages, NULL, 1, rows, horizons};
    return attend(kv, options, &batch, sort_spans(&batch), q, options->heads * kv->key_size, out);
}
