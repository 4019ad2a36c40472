/* Causal attention over a paged KV pool, read in place.

   For each head, a page holds keys as [step of the head's size][token] and then values as
   [step of the tokens][column]. Both products are then tiles. A tile's rows are the query heads
   that share a KV head, for as many neighbouring tokens as fit, so they share each read. */
#pragma once
#include "threads.h"
#include "tile.h"

#define PAGE 16

typedef struct {
    word *pool;
    long kv_heads, key_size, value_size, bf16;
} KvLayer;

typedef struct {
    long heads, window; /* a window of 0 is none */
    double scale, softcap;
    const float *sinks;
} Attention;

typedef struct { int32_t first_row, rows, position, first_page; } Span;

typedef struct {
    const Span *spans;
    const int32_t *pages;
    const int64_t *slots;
    long span_count, rows;
} Batch;

INLINE long key_words(const KvLayer *kv) { return steps_for(kv->key_size, kv->bf16) * PAGE; }
INLINE long value_stride(const KvLayer *kv) { return ROUND_UP(kv->value_size, 2 * LANES); }
INLINE long head_words(const KvLayer *kv) {
    return key_words(kv) + steps_for(PAGE, kv->bf16) * value_stride(kv);
}

static void write_kv(const KvLayer *kv, long slot, long head, const float *key,
                     const float *value) {
    long token = slot % PAGE, stride = value_stride(kv);
    word *keys = kv->pool + (slot / PAGE * kv->kv_heads + head) * head_words(kv);
    word *values = keys + key_words(kv);
    if (!kv->bf16) {
        for (long i = 0; i < kv->key_size; i++) ((float *)keys)[i * PAGE + token] = key[i];
        memcpy(values + token * stride, value, kv->value_size * sizeof(float));
        return;
    }
    for (long i = 0; i < kv->key_size; i += 2) {
        uint32_t second = i + 1 < kv->key_size ? to_bf16(key[i + 1]) : 0;
        keys[i / 2 * PAGE + token] = to_bf16(key[i]) | second << 16;
    }
    /* An even token clears its partner: what the page's last user left there may be NaN, which
       a weight of zero would not hide. So the two must be written in order. */
    word *pairs = values + token / 2 * stride;
    if (token % 2)
        for (long i = 0; i < kv->value_size; i++)
            pairs[i] = (pairs[i] & 0xffff) | (uint32_t)to_bf16(value[i]) << 16;
    else
        for (long i = 0; i < kv->value_size; i++) pairs[i] = to_bf16(value[i]);
}

/* A span's queries for one KV head are numbered token by token, head by head. */
typedef struct { int32_t span, kv_head, first, count; } Queries;

typedef struct {
    const KvLayer *kv;
    const Attention *options;
    const Batch *batch;
    const Queries *items;
    const float *q;
    float *out, *scratch;
    long q_stride, query_stride, score_stride;
} AttentionCall;

/* Turn scores into unnormalised weights, zero outside [from, to). Returns their sum. */
static float softmax_weights(float *scores, long size, long from, long to, float softcap,
                             float sink) {
    long begin = from / LANES * LANES, end = ROUND_UP(to, LANES);
    if (softcap)
        for (long i = begin; i < end; i += LANES)
            AT(scores + i) =
                softcap - 2 * softcap / (exponential(AT(scores + i) * (2 / softcap)) + 1.0f);
    for (long i = begin; i < from; i++) scores[i] = -INFINITY;
    for (long i = to; i < end; i++) scores[i] = -INFINITY;
    vec largest = splat(sink), sum = {0};
    for (long i = begin; i < end; i += LANES) largest = larger(AT(scores + i), largest);
    float max = max_of(largest);
    for (long i = begin; i < end; i += LANES)
        sum += AT(scores + i) = exponential(AT(scores + i) - max);
    memset(scores, 0, begin * sizeof(float));
    if (size > end) memset(scores + end, 0, (size - end) * sizeof(float));
    return sum_of(sum) + expf(sink - max);
}

static void attend_queries(const void *context, long item, int thread) {
    const AttentionCall *call = context;
    const KvLayer *kv = call->kv;
    const Attention *options = call->options;
    const Queries queries = call->items[item];
    const Span span = call->batch->spans[queries.span];
    long group = options->heads / kv->kv_heads, rows = queries.count, window = options->window;
    long page_words = kv->kv_heads * head_words(kv), vecs = rows <= FEW_ROWS ? 4 : 2;
    const word *pool = kv->pool + queries.kv_head * head_words(kv);
    float *staged = call->scratch + thread * TILE_ROWS * (call->query_stride + call->score_stride);
    float *scores = staged + TILE_ROWS * call->query_stride;

    long token[TILE_ROWS], head[TILE_ROWS];
    for (long r = 0; r < rows; r++) {
        token[r] = (queries.first + r) / group;
        head[r] = queries.kv_head * group + (queries.first + r) % group;
        const float *q =
            call->q + (span.first_row + token[r]) * call->q_stride + head[r] * kv->key_size;
        float *row = staged + r * call->query_stride;
        memcpy(row, q, kv->key_size * sizeof(float));
        stage(row, kv->key_size, kv->bf16);
    }
    /* Positions count from the first page that any of these queries sees. */
    long skipped = window ? MAX(0, span.position + token[0] + 1 - window) / PAGE : 0;
    long position = span.position - skipped * PAGE, size = position + token[rows - 1] + 1;
    const int32_t *pages = call->batch->pages + span.first_page + skipped;

    /* A span's first queries read its pages from memory. Their keys fetch the values, and their
       values the next head's keys. */
    int is_first = !queries.first, has_next = queries.kv_head + 1 < kv->kv_heads;
    Sums sums;
    Tile tile = {.rows = staged, .row_stride = call->query_stride, .column_stride = PAGE,
                 .steps = steps_for(kv->key_size, kv->bf16), .lead = is_first ? key_words(kv) : 0};
    float scale = options->scale;
    for (long at = 0; at < size; at += vecs * LANES) {
        for (long v = 0; v < vecs; v++) {
            long first = at + v * LANES < size ? at + v * LANES : at;
            tile.columns[v] = pool + pages[first / PAGE] * page_words + first % PAGE;
        }
        multiply(sums, &tile, rows, vecs, kv->bf16, KV);
        for (long r = 0; r < rows; r++)
            for (long v = 0; v < vecs; v++)
                AT(scores + r * call->score_stride + at + v * LANES) = sums[r][v] * scale;
    }

    float totals[TILE_ROWS];
    for (long r = 0; r < rows; r++) {
        long to = position + token[r] + 1, from = window ? MAX(0, to - window) : 0;
        float *row = scores + r * call->score_stride;
        float sink = options->sinks ? options->sinks[head[r]] : -INFINITY;
        totals[r] = softmax_weights(row, size, from, to, options->softcap, sink);
        stage(row, size, kv->bf16);
    }

    tile = (Tile){.rows = scores, .row_stride = call->score_stride,
                  .column_stride = value_stride(kv), .steps = steps_for(size, kv->bf16),
                  .pages = pages, .page_words = page_words,
                  .page_steps = steps_for(PAGE, kv->bf16),
                  .lead = is_first && has_next ? head_words(kv) - key_words(kv) : 0};
    for (long at = 0; at < kv->value_size; at += vecs * LANES) {
        if (at + vecs * LANES > value_stride(kv)) vecs = 2;
        for (long v = 0; v < vecs; v++) tile.columns[v] = pool + key_words(kv) + at + v * LANES;
        multiply(sums, &tile, rows, vecs, kv->bf16, KV);
        for (long r = 0; r < rows; r++) {
            long query = (span.first_row + token[r]) * options->heads + head[r];
            float *out = call->out + query * kv->value_size;
            for (long v = 0, column = at; v < vecs; v++, column += LANES)
                store_some(out + column, sums[r][v] / totals[r], kv->value_size - column);
        }
    }
}

/* Attend over a pool that already holds the batch's KV. Returns 0 when out of memory. */
static int attend(const KvLayer *kv, const Attention *options, const Batch *batch, const float *q,
                  long q_stride, float *out) {
    static Scratch item_scratch, thread_scratch;
    long group = options->heads / kv->kv_heads, count = 0, longest = 0;
    long most = kv->kv_heads * (batch->rows * group / TILE_ROWS + batch->span_count);
    Queries *items = reserve(&item_scratch, most * sizeof(Queries));
    if (!items) return 0;
    for (long s = 0; s < batch->span_count; s++)
        for (long head = 0; head < kv->kv_heads; head++) {
            long queries = batch->spans[s].rows * group;
            longest = MAX(longest, batch->spans[s].position + batch->spans[s].rows);
            for (long first = 0; first < queries; first += TILE_ROWS)
                items[count++] = (Queries){s, head, first, MIN(TILE_ROWS, queries - first)};
        }
    AttentionCall call = {
        .kv = kv, .options = options, .batch = batch, .items = items, .q = q, .q_stride = q_stride,
        .out = out, .query_stride = ROUND_UP(kv->key_size + 1, 16),
        .score_stride = ROUND_UP(longest, 64) + 16,
    };
    long floats = TILE_ROWS * (call.query_stride + call.score_stride);
    if (!(call.scratch = reserve(&thread_scratch, thread_pool.threads * floats * 4))) return 0;
    parallel(count, attend_queries, &call);
    return 1;
}

/* Rows [first, last) of an item that writes KV: pairs of tokens that share a word stay together. */
#define ROWS_TO_WRITE 8
INLINE long write_boundary(const Batch *batch, long item) {
    long row = MIN(batch->rows, item * ROWS_TO_WRITE);
    return row > 0 && row < batch->rows && batch->slots[row] % 2 ? row + 1 : row;
}
