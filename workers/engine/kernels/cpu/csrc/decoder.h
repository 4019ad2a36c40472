/* A whole decoder in one call, so that no Python runs between its parts.
   Tap, DecoderLayer and DecoderEnds in kernels/interface.py say what the fields mean. */
#pragma once
#include "attention.h"
#include "mixture.h"

typedef struct {
    float *made; /* NULL outside the self-check */
    const float *given;
} Tap;

/* `places` has each row's number in the batch, or is NULL if `hidden` has all rows in order. */
static void exchange(Tap tap, float *hidden, long rows, long width, const int64_t *places) {
    for (long row = 0; tap.made && row < rows; row++) {
        long at = (places ? places[row] : row) * width;
        memcpy(tap.made + at, hidden + row * width, width * 4);
        memcpy(hidden + row * width, tap.given + at, width * 4);
    }
}

typedef struct {
    Linear qkv, output;
    Mlp mlp;
    Mixture mixture; /* in place of `mlp`, if it has experts */
    const float *attention_norm, *mlp_norm, *query_norm, *key_norm;
    const float *attention_output_norm, *mlp_output_norm;
    KvLayer kv;
    Attention attention;
    long query_norm_size, key_norm_size, first_frequency, frequency_count;
    double residual_scale;
    Tap tap;
} DecoderLayer;

/* The cosines and sines of all the model's frequencies, `width` of each for a row. */
typedef struct {
    float *cos, *sin;
    long width;
} Angles;

typedef struct {
    const DecoderLayer *layer;
    const Batch *batch;
    Angles angles;
    float *qkv, eps;
} RotateCall;

/* Norm each run of `size` in `width` floats: a head, or all of them. `norm` may be NULL. */
INLINE void norm_heads(float *x, long width, const float *norm, long size, float eps) {
    for (long i = 0; norm && i < width; i += size) rms_norm(x + i, x + i, norm, size, eps);
}

static void rotate_and_write(const void *context, long item, int thread) {
    const RotateCall *call = context;
    const DecoderLayer *layer = call->layer;
    long size = layer->kv.key_size, middle = layer->frequency_count;
    long heads = layer->attention.heads, kv_heads = layer->kv.kv_heads;
    long last = write_boundary(call->batch, item + 1);
    for (long row = write_boundary(call->batch, item); row < last; row++) {
        long first = row * call->angles.width + layer->first_frequency;
        const float *cos = call->angles.cos + first, *sin = call->angles.sin + first;
        float *queries = call->qkv + row * layer->qkv.outputs, *keys = queries + heads * size;
        norm_heads(queries, heads * size, layer->query_norm, layer->query_norm_size, call->eps);
        norm_heads(keys, kv_heads * size, layer->key_norm, layer->key_norm_size, call->eps);
        for (long head = 0; head < heads + kv_heads; head++) {
            float *x = queries + head * size;
            for (long i = 0; i < middle; i += LANES) {
                long left = middle - i;
                vec a = load_some(x + i, left, 0), b = load_some(x + middle + i, left, 0);
                vec c = load_some(cos + i, left, 0), s = load_some(sin + i, left, 0);
                store_some(x + i, a * c - b * s, left);
                store_some(x + middle + i, b * c + a * s, left);
            }
            if (head >= heads)
                write_kv(&layer->kv, call->batch->slots[row], head - heads, x, x + kv_heads * size);
        }
    }
}

#define ROWS_TO_ADD 16

typedef struct {
    float *hidden, *change;
    const float *norm;
    long rows, width;
    float scale, eps;
} AddCall;

static void add_rows(const void *context, long item, int thread) {
    const AddCall *call = context;
    long width = call->width;
    for (long row = item * ROWS_TO_ADD; row < MIN(call->rows, (item + 1) * ROWS_TO_ADD); row++) {
        float *hidden = call->hidden + row * width, *change = call->change + row * width;
        if (call->norm) rms_norm(change, change, call->norm, width, call->eps);
        for (long i = 0; i < width; i += LANES) {
            long left = width - i;
            vec sum = load_some(hidden + i, left, 0) + load_some(change + i, left, 0) * call->scale;
            store_some(hidden + i, sum, left);
        }
    }
}

/* hidden += scale * norm(change). `norm` may be NULL. */
static void add_change(AddCall call) { parallel(CEIL_DIV(call.rows, ROWS_TO_ADD), add_rows, &call); }

/* The same, where the change is last(x). Returns 0 when out of memory. */
static int add_product(AddCall call, const Linear *last, const float *x) {
    if (!call.norm && call.scale == 1) return apply(last, x, call.rows, NULL, 0, call.hidden, 1);
    if (!apply(last, x, call.rows, NULL, 0, call.change, 0)) return 0;
    add_change(call);
    return 1;
}

/* Write a layer's KV, and return what its attention mixes, or NULL when out of memory. */
static float *start_layer(const DecoderLayer *layer, const Batch *batch, const PageTable *sorted,
                          const float *hidden, Angles angles, float eps) {
    static Scratch qkv_scratch, mixed_scratch;
    long rows = batch->rows;
    float *qkv = reserve(&qkv_scratch, rows * layer->qkv.outputs * 4);
    float *mixed = reserve(&mixed_scratch, rows * layer->output.inputs * 4);
    if (!qkv || !mixed || !apply(&layer->qkv, hidden, rows, layer->attention_norm, eps, qkv, 0))
        return NULL;
    RotateCall call = {layer, batch, angles, qkv, eps};
    parallel(CEIL_DIV(rows, ROWS_TO_WRITE), rotate_and_write, &call);
    long stride = layer->qkv.outputs;
    return attend(&layer->kv, &layer->attention, batch, sorted, qkv, stride, mixed) ? mixed : NULL;
}

/* Run the rest of a layer on `hidden`, in place. Returns 0 when out of memory. */
static int finish_layer(const DecoderLayer *layer, const float *mixed, float *hidden, long rows,
                        float eps) {
    static Scratch change_scratch, wide_scratch;
    long width = layer->output.outputs;
    float *change = reserve(&change_scratch, rows * width * 4);
    AddCall add = {
        hidden, change, layer->attention_output_norm, rows, width, layer->residual_scale, eps,
    };
    if (!change || !add_product(add, &layer->output, mixed)) return 0;
    add.norm = layer->mlp_output_norm;
    if (layer->mixture.experts) {
        if (!apply_mixture(&layer->mixture, hidden, rows, layer->mlp_norm, eps, change)) return 0;
        add_change(add);
        return 1;
    }
    float *wide = reserve(&wide_scratch, rows * layer->mlp.gate_up.outputs * 4);
    return wide && apply(&layer->mlp.gate_up, hidden, rows, layer->mlp_norm, eps, wide, 0)
        && add_product(add, &layer->mlp.down, wide);
}

/* Copy some rows into `scratch`, and return them, or NULL when out of memory. */
static float *gather_rows(Scratch *scratch, const float *from, long width, const int64_t *rows,
                          long count) {
    float *to = reserve(scratch, count * width * 4);
    for (long i = 0; to && i < count; i++) memcpy(to + i * width, from + rows[i] * width, width * 4);
    return to;
}

typedef struct {
    Linear embedding, head;
    const DecoderLayer *layers;
    const float *norm, *frequencies, *rope_scales;
    const int64_t *rope_axes; /* or NULL */
    long layer_count, frequency_count;
    double embedding_scale, logit_scale, logit_softcap, eps;
    Tap tap;
} Decoder;

typedef struct {
    const Decoder *model;
    const Batch *batch;
    const int64_t *tokens, *positions;
    float *hidden;
    Angles angles;
} BeginCall;

static void begin_row(const void *context, long row, int thread) {
    const BeginCall *call = context;
    const Decoder *model = call->model;
    Angles angles = call->angles;
    float *hidden = call->hidden + row * model->embedding.inputs, scale = model->embedding_scale;
    look_up(&model->embedding, call->tokens[row], hidden);
    if (scale != 1)
        for (long i = 0; i < model->embedding.inputs; i++) hidden[i] *= scale;
    const int32_t *by_axis = model->rope_axes ? call->batch->rope_positions : NULL;
    for (long i = 0; i < angles.width; i++) {
        long position =
            by_axis ? by_axis[model->rope_axes[i] * call->batch->rows + row] : call->positions[row];
        float angle = position * model->frequencies[i];
        angles.cos[row * angles.width + i] = cosf(angle) * model->rope_scales[i];
        angles.sin[row * angles.width + i] = sinf(angle) * model->rope_scales[i];
    }
}

typedef struct {
    const Decoder *model;
    float *logits;
} FinishCall;

/* Scale and cap one row of logits. */
static void finish_row(const void *context, long row, int thread) {
    const FinishCall *call = context;
    long size = call->model->head.outputs;
    float *logits = call->logits + row * size;
    float scale = call->model->logit_scale, softcap = call->model->logit_softcap;
    for (long i = 0; i < size; i += LANES) {
        vec x = load_some(logits + i, size - i, 0) * scale;
        if (softcap) x = softcap - 2 * softcap / (exponential(x * (2 / softcap)) + 1.0f);
        store_some(logits + i, x, size - i);
    }
}

/* Compute the logits of the `wanted` rows. `windowed` is the batch with the pages of layers that
   have a window. Returns 0 when out of memory. */
static int run_decoder(const Decoder *model, const Batch *batch, const Batch *windowed,
                       const int64_t *tokens, const int64_t *positions, const int64_t *wanted,
                       long count, float *logits) {
    static Scratch scratch, wanted_hidden, wanted_mixed;
    long rows = batch->rows, width = model->embedding.inputs;
    long angle_count = rows * model->frequency_count;
    float *hidden = reserve(&scratch, (rows * width + 2 * angle_count) * 4);
    if (!hidden) return 0;
    float *cos = hidden + rows * width;
    Angles angles = {cos, cos + angle_count, model->frequency_count};
    parallel(rows, begin_row, &(BeginCall){model, batch, tokens, positions, hidden, angles});
    for (long i = 0; i < batch->image_row_count; i++)
        memcpy(hidden + batch->image_rows[i] * width, batch->image_states + i * width, width * 4);
    exchange(model->tap, hidden, rows, width, NULL);
    /* A window's table lacks the pages that it has passed, so all layers take this order. */
    const PageTable *sorted = sort_spans(batch);
    for (long i = 0; i < model->layer_count; i++) {
        const DecoderLayer *layer = model->layers + i;
        const Batch *own = layer->attention.window ? windowed : batch;
        float *mixed = start_layer(layer, own, sorted, hidden, angles, model->eps);
        int is_last = i + 1 == model->layer_count;
        /* Once the last layer has its KV, nothing reads the rows that give no logits. */
        if (mixed && is_last) {
            if (!(rows = count)) return 1;
            hidden = gather_rows(&wanted_hidden, hidden, width, wanted, count);
            mixed = gather_rows(&wanted_mixed, mixed, layer->output.inputs, wanted, count);
        }
        if (!hidden || !mixed || !finish_layer(layer, mixed, hidden, rows, model->eps)) return 0;
        exchange(layer->tap, hidden, rows, width, is_last ? wanted : NULL);
    }
    if (!apply(&model->head, hidden, count, model->norm, model->eps, logits, 0)) return 0;
    if (model->logit_scale != 1 || model->logit_softcap)
        parallel(count, finish_row, &(FinishCall){model, logits});
    return 1;
}
