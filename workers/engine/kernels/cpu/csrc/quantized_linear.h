/* A linear layer whose weights are quantized. */
#pragma once
#include "linear_call.h"
#include "strip_product.h"
#include "threads.h"

/* A block of rows stays in the L2 cache while the weights stream past it. */
#define MAX_BLOCK_ROWS 64
#define MAX_BLOCK_BYTES (384 * 1024)
/* An item's outputs fill whole cache lines, so threads do not write to the same one. */
#define ITEM_COLUMNS 32

typedef struct {
    LinearCall call;
    /* For each part, [block][group][row]. Parts that take their inputs in one order share them. */
    Activations *staged[MAX_PARTS];
    float *scratch;
    long block_rows, items, needs;
} QuantizedCall;

INLINE long items_for(const Quantized *part) { return CEIL_DIV(part->outputs, ITEM_COLUMNS); }

static void quantize_rows(const void *context, long item, int thread) {
    const QuantizedCall *quantized = context;
    const LinearCall *call = &quantized->call;
    long inputs = call->layer->inputs, end = MIN(call->rows, (item + 1) * ROWS_AT_ONCE);
    float *normed = quantized->scratch + thread * 2 * inputs, *ordered = normed + inputs;
    long first = item * ROWS_AT_ONCE / quantized->block_rows * quantized->block_rows;
    long rows = MIN(quantized->block_rows, call->rows - first);
    for (long row = item * ROWS_AT_ONCE; row < end; row++) {
        const float *x = call->x + row * inputs;
        if (call->norm) rms_norm(normed, x, call->norm, inputs, call->eps), x = normed;
        for (long p = 0; p < call->layer->part_count; p++) {
            if (p && quantized->staged[p] == quantized->staged[p - 1]) continue;
            const int32_t *order = call->layer->parts[p].order;
            for (long i = 0; order && i < inputs; i++) ordered[i] = x[order[i]];
            Activations *block = quantized->staged[p] + first * (inputs / GROUP);
            quantize_row(block + row - first, rows, order ? ordered : x, inputs, quantized->needs);
        }
    }
}

/* The sums of one strip of a part for a block of rows, with their bias. */
INLINE void strip_sums(vec *sums, const QuantizedCall *quantized, long p, long column, long first,
                       long rows) {
    const Linear *layer = quantized->call.layer;
    const Activations *x = quantized->staged[p] + first * (layer->inputs / GROUP);
    multiply_strip(sums, layer->parts + p, column / LANES, x, rows);
    if (!layer->bias) return;
    const float *bias = layer->bias + column;
    for (long before = 0; before < p; before++) bias += layer->parts[before].outputs;
    for (long r = 0; r < rows; r++) sums[r] += load_some(bias, layer->parts[p].outputs - column, 0);
}

/* One block of rows times ITEM_COLUMNS outputs. */
static void multiply_columns(const void *context, long item, int thread) {
    const QuantizedCall *quantized = context;
    const LinearCall *call = &quantized->call;
    const Linear *layer = call->layer;
    long first = item / quantized->items * quantized->block_rows, p = 0, start = 0;
    long rows = MIN(quantized->block_rows, call->rows - first);
    for (item %= quantized->items; item >= items_for(layer->parts + p); p++)
        item -= items_for(layer->parts + p), start += layer->parts[p].outputs;
    long outputs = layer->parts[p].outputs, end = MIN(outputs, (item + 1) * ITEM_COLUMNS);
    _Alignas(64) vec sums[MAX_BLOCK_ROWS], ups[MAX_BLOCK_ROWS];
    for (long column = item * ITEM_COLUMNS; column < end; column += LANES) {
        strip_sums(sums, quantized, p, column, first, rows);
        if (layer->activation) strip_sums(ups, quantized, 1, column, first, rows);
        for (long r = 0; r < rows; r++) {
            if (layer->activation) sums[r] = activate(sums[r], ups[r], layer->activation);
            put(call, first + r, start + column, start + outputs, sums[r]);
        }
    }
}

static int apply_quantized(LinearCall call) {
    static Scratch staged[MAX_PARTS], scratch;
    const Linear *layer = call.layer;
    long row_bytes = layer->inputs / GROUP * sizeof(Activations);
    long most = MIN(MAX_BLOCK_ROWS, MAX(16, MAX_BLOCK_BYTES / row_bytes / 4 * 4));
    QuantizedCall quantized = {
        .call = call, .scratch = reserve(&scratch, thread_pool.threads * 2 * layer->inputs * 4),
        .block_rows = ROUND_UP(CEIL_DIV(call.rows, CEIL_DIV(call.rows, most)), ROWS_AT_ONCE),
    };
    for (long p = 0; p < layer->part_count; p++) {
        int shares = p && layer->parts[p].order == layer->parts[p - 1].order;
        quantized.staged[p] =
            shares ? quantized.staged[p - 1] : reserve(staged + p, call.rows * row_bytes);
        if (!quantized.staged[p] || !quantized.scratch) return 0;
        quantized.needs |= needs_of(layer->parts + p);
        if (!p || !layer->activation) quantized.items += items_for(layer->parts + p);
    }
    parallel(CEIL_DIV(call.rows, ROWS_AT_ONCE), quantize_rows, &quantized);
    long blocks = CEIL_DIV(call.rows, quantized.block_rows);
    parallel(blocks * quantized.items, multiply_columns, &quantized);
    return 1;
}
