/* A linear layer whose weights are floats or bfloat16. */
#pragma once
#include "linear_call.h"
#include "tile.h"

/* Weights are [panel][step][PANEL] words, so a tile reads its columns as one sequential stream.
   There is an even number of panels. A gated layer's panel is a vector of gates and then the
   matching vector of ups, so the activation finds both in one tile. */
#define PANEL (2 * LANES)
/* A block of input rows stays in the L2 cache while the weights stream past it. */
#define BLOCK_BYTES (192 * 1024)
#define ROWS_TO_STAGE 16

typedef struct {
    LinearCall call;
    float *staged;
    long stride, blocks, pairs;
} DenseCall;

static void stage_rows(const DenseCall *dense, long item) {
    const LinearCall *call = &dense->call;
    long inputs = call->layer->inputs;
    for (long r = item * ROWS_TO_STAGE; r < MIN(call->rows, (item + 1) * ROWS_TO_STAGE); r++) {
        float *row = dense->staged + r * dense->stride;
        const float *x = input_row(call, r);
        if (call->norm) rms_norm(row, x, call->norm, inputs, call->eps), x = row;
        stage(row, x, inputs, call->layer->bf16);
    }
}

INLINE void finish_panel(const LinearCall *call, long row, long panel, const vec *sums) {
    const float *bias = call->layer->bias;
    long end = call->layer->outputs;
    vec a = sums[0], b = sums[1];
    if (bias) a += AT(bias + panel * PANEL), b += AT(bias + panel * PANEL + LANES);
    if (call->layer->activation) {
        put(call, row, panel * LANES, end, activate(a, b, call->layer->activation));
    } else {
        put(call, row, panel * PANEL, end, a);
        put(call, row, panel * PANEL + LANES, end, b);
    }
}

/* One block of rows times one pair of panels. After the last item, this thread goes elsewhere. */
static void multiply_pair(const DenseCall *dense, long item, int is_last) {
    const LinearCall *call = &dense->call;
    const Linear *layer = call->layer;
    long block = item / dense->pairs, pair = item % dense->pairs;
    long first = call->rows * block / dense->blocks;
    long rows = call->rows * (block + 1) / dense->blocks - first;
    long steps = steps_for(layer->inputs, layer->bf16), panel_words = steps * PANEL;
    long tiles = CEIL_DIV(rows, TILE_ROWS), panels = rows <= FEW_ROWS ? 2 : 1;
    Tile tile = {.row_stride = dense->stride, .column_stride = PANEL, .steps = steps};
    /* The next weights arrive evenly during all the tiles of these ones. */
    long step_bytes = panels * PANEL * 4 / STREAMS(2 * panels);
    tile.ahead_gap = steps * step_bytes;
    tile.ahead_stride = CEIL_DIV(step_bytes, tiles);
    for (long panel = 2 * pair; panel < 2 * pair + 2; panel += panels) {
        const word *weights = layer->weights + panel * panel_words;
        for (int v = 0; v < 4; v++) tile.columns[v] = weights + v / 2 * panel_words + v % 2 * LANES;
        for (long t = 0; t < tiles; t++) {
            long row = first + rows * t / tiles, count = first + rows * (t + 1) / tiles - row;
            Sums sums;
            tile.rows = dense->staged + row * dense->stride;
            tile.ahead =
                (const char *)(weights + panels * panel_words) + t * steps * tile.ahead_stride;
            if (is_last && panel + panels == 2 * pair + 2) tile.ahead = (const char *)weights;
            multiply((float *)sums, &tile, count, 2 * panels, layer->bf16, WEIGHTS);
            for (long r = 0; r < count; r++)
                for (long p = 0; p < panels; p++)
                    finish_panel(call, row + r, panel + p, sums[r] + 2 * p);
        }
    }
}

static Work plan_dense(DenseCall *dense, LinearCall call) {
    const Linear *layer = call.layer;
    /* An odd number of cache lines a row, so that a tile's rows fall in different cache sets. */
    long stride = ROUND_UP(layer->inputs + 1, 32) + 16;
    long block_rows = MAX(4 * TILE_ROWS, BLOCK_BYTES / (stride * 4) / TILE_ROWS * TILE_ROWS);
    *dense = (DenseCall){
        .call = call, .stride = stride, .blocks = CEIL_DIV(call.rows, block_rows),
        .pairs = CEIL_DIV(layer->outputs, layer->activation ? PANEL : 2 * PANEL),
    };
    long staging_items = CEIL_DIV(call.rows, ROWS_TO_STAGE);
    return (Work){{staging_items, dense->blocks * dense->pairs}, call.rows * stride * 4};
}
