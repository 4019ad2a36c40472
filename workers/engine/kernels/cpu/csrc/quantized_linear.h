/* A linear layer whose weights are quantized. */
#pragma once
#include "linear_call.h"
#include "strip_product.h"

/* A block of rows stays in the L2 cache while the weights stream past it. */
#define MAX_BLOCK_ROWS 64
#define MAX_BLOCK_BYTES (384 * 1024)
/* An item's outputs fill whole cache lines, so threads do not write to the same one. */
#define ITEM_COLUMNS 32

typedef struct {
    LinearCall call;
    /* For each part, [block][group][row]. Parts that take their inputs in one order share them. */
    Activations *staged;
    long part_starts[MAX_PARTS], block_rows, items, needs;
} QuantizedCall;

INLINE long items_for(const Quantized *part) { return CEIL_DIV(part->outputs, ITEM_COLUMNS); }

INLINE Activations *staged_block(const QuantizedCall *quantized, long part, long first_row) {
    long groups = quantized->call.layer->inputs / GROUP;
    return quantized->staged + quantized->part_starts[part] + first_row * groups;
}

/* `scratch` has room for two rows. */
static void quantize_rows(const QuantizedCall *quantized, long item, float *scratch) {
    const LinearCall *call = &quantized->call;
    long inputs = call->layer->inputs, end = MIN(call->rows, (item + 1) * ROWS_AT_ONCE);
    float *normed = scratch, *ordered = normed + inputs;
    long first = item * ROWS_AT_ONCE / quantized->block_rows * quantized->block_rows;
    long rows = MIN(quantized->block_rows, call->rows - first);
    for (long row = item * ROWS_AT_ONCE; row < end; row++) {
        const float *x = input_row(call, row);
        if (call->norm) rms_norm(normed, x, call->norm, inputs, call->eps), x = normed;
        for (long p = 0; p < call->layer->part_count; p++) {
            if (p && quantized->part_starts[p] == quantized->part_starts[p - 1]) continue;
            const int32_t *order = call->layer->parts[p].order;
            for (long i = 0; order && i < inputs; i++) ordered[i] = x[order[i]];
            Activations *block = staged_block(quantized, p, first);
            quantize_row(block + row - first, rows, order ? ordered : x, inputs, quantized->needs);
        }
    }
}

/* The sums of one strip of a part for a block of rows, with their bias. */
INLINE void strip_sums(vec *sums, const QuantizedCall *quantized, long p, long column, long first,
                       long rows) {
    const Linear *layer = quantized->call.layer;
    const Activations *x = staged_block(quantized, p, first);
    multiply_strip(sums, layer->parts + p, column / LANES, x, rows);
    if (!layer->bias) return;
    const float *bias = layer->bias + column;
    for (long before = 0; before < p; before++) bias += layer->parts[before].outputs;
    for (long r = 0; r < rows; r++) sums[r] += load_some(bias, layer->parts[p].outputs - column, 0);
}

/* One block of rows times ITEM_COLUMNS outputs. */
static void multiply_columns(const QuantizedCall *quantized, long item) {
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

static Work plan_quantized(QuantizedCall *quantized, LinearCall call) {
    const Linear *layer = call.layer;
    long groups = layer->inputs / GROUP, row_bytes = groups * sizeof(Activations), orders = 0;
    long most = MIN(MAX_BLOCK_ROWS, MAX(16, MAX_BLOCK_BYTES / row_bytes / 4 * 4));
    *quantized = (QuantizedCall){
        .call = call,
        .block_rows = ROUND_UP(CEIL_DIV(call.rows, CEIL_DIV(call.rows, most)), ROWS_AT_ONCE),
    };
    for (long p = 0; p < layer->part_count; p++) {
        orders += !p || layer->parts[p].order != layer->parts[p - 1].order;
        quantized->part_starts[p] = (orders - 1) * call.rows * groups;
        quantized->needs |= needs_of(layer->parts + p);
        if (!p || !layer->activation) quantized->items += items_for(layer->parts + p);
    }
    long items = CEIL_DIV(call.rows, quantized->block_rows) * quantized->items;
    return (Work){{CEIL_DIV(call.rows, ROWS_AT_ONCE), items}, orders * call.rows * row_bytes};
}
