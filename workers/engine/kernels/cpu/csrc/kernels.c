/* What kernels.py calls. Each function that computes returns 0 when it is out of memory. */
#include "sample.h"
#include "search.h"
#include "bert.h"

#define LOCKED(expression)                   \
    pthread_mutex_lock(&caller_lock);       \
    long succeeded = (expression);          \
    pthread_mutex_unlock(&caller_lock);     \
    return succeeded

EXPORT long lanes(void) { return LANES; }

EXPORT long page_words(const KvLayer *kv) { return words_a_page(kv); }

EXPORT long linear(const Linear *layer, const float *x, long rows, float *out) {
    LOCKED(apply(layer, x, rows, NULL, 0, out, 0));
}

EXPORT long attention(const KvLayer *kv, const Attention *options, const Batch *batch,
                      const float *q, const float *k, const float *v, float *out) {
    for (long i = 0; i < batch->rows * kv->kv_heads; i++)
        write_kv(kv, batch->slots[i / kv->kv_heads], i % kv->kv_heads, k + i * kv->key_size,
                 v + i * kv->value_size);
    LOCKED(attend(kv, options, batch, sort_spans(batch), q, options->heads * kv->key_size, out));
}

EXPORT long decoder(const Decoder *model, const Batch *batch, const Batch *windowed,
                    const int64_t *tokens, const int64_t *positions, const int64_t *wanted,
                    long count, float *logits) {
    LOCKED(run_decoder(model, batch, windowed, tokens, positions, wanted, count, logits));
}

EXPORT long bert_layer(const BertLayer *layer, const Batch *batch, double eps, float *hidden) {
    LOCKED(run_bert_layer(layer, batch, eps, hidden));
}

EXPORT long gelu_tanh(float *x, long count) { LOCKED(apply_gelu(x, count)); }

EXPORT long layer_norm(const float *x, const float *weight, const float *bias, float *out,
                       long rows, long width, double eps) {
    LOCKED(norm_rows((LayerNormCall){x, weight, bias, out, eps, width}, rows));
}

EXPORT long add_into(float *sum, float *x, long rows, long width) {
    LOCKED((add_change((AddCall){sum, x, NULL, rows, width, 1}), 1));
}

EXPORT long store_all(const KvLayer *kv, long tokens, const float *k, const float *v) {
    LOCKED(store_tokens(kv, tokens, k, v));
}

EXPORT long attend_to_all(const KvLayer *kv, const Attention *options, const int32_t *pages,
                          long tokens, const float *q, long rows, float *out) {
    LOCKED(attend_to_tokens(kv, options, pages, tokens, q, rows, out));
}

static int sample_rows(SampleCall *call, long rows) {
    static Scratch scratch;
    call->stride = ROUND_UP(CEIL_DIV(call->vocabulary, SAMPLE_BLOCK) * (SAMPLE_BLOCK + 1), 16);
    if (!(call->scratch = reserve(&scratch, thread_pool.threads * call->stride * 4))) return 0;
    parallel(rows, sample_row, call);
    return 1;
}

EXPORT long sample(const float *logits, long rows, long vocabulary, const SamplingParams *params,
                   int64_t *tokens) {
    SampleCall call = {
        .logits = logits, .params = params, .tokens = tokens, .vocabulary = vocabulary,
    };
    LOCKED(sample_rows(&call, rows));
}
