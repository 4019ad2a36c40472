/* A layer of BERT: a decoder's attention, an MLP with no gate, and a layer norm after each. */
#pragma once
#include "decoder.h"
#include "tower.h"

typedef struct {
    DecoderLayer parts; /* Its two output norms are the layer norms' weights. */
    const float *attention_norm_bias, *mlp_norm_bias;
} BertLayer;

/* x times the normal distribution up to x, by Abramowitz and Stegun's 7.1.26, to within 1e-7. */
static void exact_gelu_row(const void *context, long row, int thread) {
    const GeluCall *call = context;
    const float terms[] = {-1.453152027f, 1.421413741f, -0.284496736f, 0.254829592f};
    float *own = call->x + row * call->count;
    for (long i = 0, left = call->count; left > 0; i += LANES, left -= LANES) {
        vec x = load_some(own + i, left, 0), size = larger(x, -x);
        vec t = 1.0f / (1.0f + 0.231641888f * size), series = splat(1.061405429f);
        EACH(term, 4) series = series * t + terms[term];
        vec tail = 0.5f * series * t * exponential(-0.5f * x * x);
        store_some(own + i, larger(x, splat(0)) - size * tail, left);
    }
}

/* hidden = norm(hidden + last(x)). Returns 0 when out of memory. */
static int add_and_norm(LayerNormCall norm, long rows, const Linear *last, const float *x) {
    return apply(last, x, rows, NULL, 0, norm.out, 1) && norm_rows(norm, rows);
}

/* Run a layer on `hidden`, in place. Returns 0 when out of memory. */
static int run_bert_layer(const BertLayer *bert, const Batch *batch, float eps, float *hidden) {
    static Scratch scratch;
    const DecoderLayer *layer = &bert->parts;
    long rows = batch->rows, wide_size = layer->mlp.gate_up.outputs;
    LayerNormCall norm = {hidden, layer->attention_output_norm, bert->attention_norm_bias, hidden,
                          eps, layer->output.outputs};
    float *mixed = start_layer(layer, batch, sort_spans(batch), hidden, (Angles){0}, eps);
    float *wide = reserve(&scratch, rows * wide_size * 4);
    if (!mixed || !wide || !add_and_norm(norm, rows, &layer->output, mixed)
        || !apply(&layer->mlp.gate_up, hidden, rows, NULL, 0, wide, 0))
        return 0;
    parallel(rows, exact_gelu_row, &(GeluCall){wide, wide_size});
    norm.weight = layer->mlp_output_norm, norm.bias = bert->mlp_norm_bias;
    return add_and_norm(norm, rows, &layer->mlp.down, wide);
}
