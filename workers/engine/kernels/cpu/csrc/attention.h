/* Attention over a paged KV pool, read in place.

   A thread takes some queries of one KV head together: a token's heads, neighbouring tokens, and
   jobs that share a prefix. It reads each of their pages once, for all the queries that see it.
   A query's sums still run through its own pages in their order, so sharing changes no bit.

   A long context is taken in segments, with an online softmax, so that the scores stay in the
   cache. Segments begin at fixed positions, so they do not depend on the batch either. */
#pragma once
#include "fetcher.h"
#include "sharing.h"

/* The most queries that a thread takes together. More would write more scores than they save. */
#define MAX_TILES 4
#define MAX_QUERIES (MAX_TILES * TILE_ROWS)
/* A thread takes fewer together if it would otherwise not get so many items. */
#define ITEMS_A_THREAD 3
/* The positions in a segment. */
#define SEGMENT 4096
/* So many pages' values stay in the L1 cache while the tiles pass them. */
#define BLOCK_PAGES 8
/* Keys are fetched so many pages before their turn, and values a block before. */
#define KEY_LEAD_PAGES 4

typedef struct {
    long heads, window; /* a window of 0 is none */
    double scale, softcap;
    const float *sinks;
} Attention;

/* A row of the batch. In the order of the sorted spans, their queries for one KV head are numbered
   token by token, head by head. */
typedef struct {
    const int32_t *pages;
    int32_t row, position, horizon;
} Token;

typedef struct { int32_t kv_head, first, count, ends_group; } Queries;

typedef struct {
    const KvLayer *kv;
    const Attention *options;
    const Token *tokens;
    const Queries *items;
    const float *q;
    float *out, *scratch;
    long q_stride, query_stride, score_stride, thread_floats;
} AttentionCall;

/* An item's KV head, and a row for each of its queries in each of three tables. */
typedef struct {
    const word *pool;
    float *staged, *scores, *mixed;
} Tables;

/* Turn a few vectors of scores into staged weights, and add those to `sum`. */
INLINE void weigh(vec *sum, float *scores, long at, float max, int count, long bf16) {
    vec weights[EXPONENTIALS];
    EACH(i, count) weights[i] = AT(scores + at + i * LANES) - max;
    exponentials(weights, count);
    EACH(i, count) *sum += weights[i], stage_vector(scores, at + i * LANES, weights[i], bf16);
}

/* A query's softmax so far: its largest score, and the sum of its weights relative to that. */
typedef struct { float max, total; } Softmax;

/* Turn a segment's scores into unnormalised weights, which are zero outside [from, to) in the pages
   that it touches, and stage them. Returns the factor by which the earlier weights have shrunk. */
static float softmax_weights(Softmax *softmax, float *scores, long from, long to, float softcap,
                             long bf16) {
    long begin = from / PAGE * PAGE, end = ROUND_UP(to, PAGE);
    if (softcap)
        for (long i = begin; i < end; i += LANES)
            AT(scores + i) =
                softcap - 2 * softcap / (exponential(AT(scores + i) * (2 / softcap)) + 1.0f);
    for (long i = begin; i < from; i++) scores[i] = -INFINITY;
    for (long i = to; i < end; i++) scores[i] = -INFINITY;
    vec largest = splat(softmax->max), sum = {0};
    for (long i = begin; i < end; i += LANES) largest = larger(AT(scores + i), largest);
    float max = max_of(largest);
    for (; begin + EXPONENTIALS * LANES <= end; begin += EXPONENTIALS * LANES)
        weigh(&sum, scores, begin, max, EXPONENTIALS, bf16);
    for (; begin < end; begin += LANES) weigh(&sum, scores, begin, max, 1, bf16);
    float factor = expf(softmax->max - max);
    *softmax = (Softmax){max, sum_of(sum) + softmax->total * factor};
    return factor;
}

/* Cut a run's queries into tiles that are as even as can be. Returns how many there are. */
INLINE long cut_tiles(long *starts, Run run) {
    long tiles = CEIL_DIV(run.count, TILE_ROWS);
    for (long t = 0; t <= tiles; t++) starts[t] = run.first + run.count * t / tiles;
    return tiles;
}

/* A run of one tile waits on memory, and gets no pages here: the tile's own `lead` does better. */
INLINE Fetcher fetcher_for(const KvLayer *kv, Run run, const word *start, long words, long lead) {
    long end = CEIL_DIV(run.to, PAGE);
    long first = run.count > TILE_ROWS ? MIN(end, run.from / PAGE + lead) : end;
    return (Fetcher){start, run.pages + first, run.pages + end, words_a_page(kv), words};
}

/* The scores may run on past the run's end, into what a later run writes. */
static void score_run(const AttentionCall *call, Tables tables, Run run) {
    const KvLayer *kv = call->kv;
    long starts[MAX_TILES + 1], tiles = cut_tiles(starts, run), vecs = run.count <= FEW_ROWS ? 4 : 2;
    Tile tile = {.row_stride = call->query_stride, .column_stride = PAGE,
                 .steps = steps_for(kv->key_size, kv->bf16), .out_stride = call->score_stride,
                 .scale = call->options->scale, .lead = tiles == 1 ? key_words(kv) : 0};
    Fetcher keys = fetcher_for(kv, run, tables.pool, key_words(kv), KEY_LEAD_PAGES);
    long share = CEIL_DIV(tile.steps * vecs * LANES, tiles);
    for (long at = run.from; at < run.to; at += vecs * LANES) {
        for (long v = 0; v < vecs; v++) {
            long first = at + v * LANES < run.to ? at + v * LANES : at;
            tile.columns[v] = tables.pool + run.pages[first / PAGE] * keys.page_words + first % PAGE;
        }
        for (long t = 0; t < tiles; t++) {
            fetch(&keys, share);
            tile.rows = tables.staged + starts[t] * call->query_stride;
            float *scores = tables.scores + starts[t] * call->score_stride + at;
            multiply(scores, &tile, starts[t + 1] - starts[t], vecs, kv->bf16, KV);
        }
    }
}

/* Add the run's weighted values to what its queries have mixed so far. A lone tile meanwhile
   fetches what lies `lead` words after those values. */
static void mix_run(const AttentionCall *call, Tables tables, Run run, long lead) {
    const KvLayer *kv = call->kv;
    const word *start = tables.pool + key_words(kv);
    long starts[MAX_TILES + 1], tiles = cut_tiles(starts, run), stride = value_stride(kv);
    long value_words = head_words(kv) - key_words(kv);
    Tile tile = {.row_stride = call->score_stride, .column_stride = stride, .out_stride = stride,
                 .scale = 1, .page_words = words_a_page(kv), .page_steps = steps_for(PAGE, kv->bf16),
                 .lead = tiles == 1 ? lead : 0};
    Fetcher values = fetcher_for(kv, run, start, value_words, BLOCK_PAGES);
    long share = CEIL_DIV(BLOCK_PAGES * tile.page_steps * 2 * LANES, tiles);
    long block = tiles > 1 ? BLOCK_PAGES * PAGE : run.to;
    for (long from = run.from; from < run.to; from += block) {
        const float *weights = tables.scores + staged_floats(from, kv->bf16);
        tile.pages = run.pages + from / PAGE;
        tile.steps = steps_for(MIN(run.to - from, block), kv->bf16);
        for (long at = 0, vecs; at < stride; at += vecs * LANES) {
            vecs = run.count <= FEW_ROWS && at + 4 * LANES <= stride ? 4 : 2;
            for (long v = 0; v < vecs; v++) tile.columns[v] = start + at + v * LANES;
            for (long t = 0; t < tiles; t++) {
                fetch(&values, share);
                tile.rows = weights + starts[t] * call->score_stride;
                float *mixed = tables.mixed + starts[t] * stride + at;
                multiply(mixed, &tile, starts[t + 1] - starts[t], vecs, kv->bf16, KV);
            }
        }
    }
}

/* The part of a query that lies in the segment from `start`, with positions that count from there. */
INLINE Query in_segment(Query query, long start) {
    long from = MAX(0, query.from - start), to = MIN(SEGMENT, query.to - start);
    if (from >= to) return (Query){0};
    return (Query){query.pages + start / PAGE, query.row, query.head, from, to, from / PAGE};
}

/* Guess how many words after a segment's values lie the keys that the thread reads next: those of
   the next segment, or else the next head's first. It holds where pages were allocated in a row. */
static long lead_to_keys(const KvLayer *kv, Query query, long start, int has_next_head) {
    int is_last = start + SEGMENT >= query.to;
    if (is_last && !has_next_head) return 0;
    long here = MAX(start, query.from), next = is_last ? query.from : here + SEGMENT;
    long pages = query.pages[MIN(next, query.to - 1) / PAGE] - query.pages[here / PAGE];
    return pages * words_a_page(kv) + is_last * head_words(kv) - key_words(kv);
}

static void attend_queries(const void *context, long item, int thread) {
    const AttentionCall *call = context;
    const KvLayer *kv = call->kv;
    const Attention *options = call->options;
    const Queries own = call->items[item];
    long group = options->heads / kv->kv_heads, count = own.count, stride = value_stride(kv);
    Tables tables = {kv->pool + own.kv_head * head_words(kv)};
    tables.staged = call->scratch + thread * call->thread_floats;
    tables.mixed = tables.staged + count * call->query_stride;
    tables.scores = tables.mixed + count * stride;

    Query whole[MAX_QUERIES], queries[MAX_QUERIES];
    Softmax softmaxes[MAX_QUERIES];
    long first = INT32_MAX, end = 0;
    for (long r = 0; r < count; r++) {
        Token token = call->tokens[(own.first + r) / group];
        long head = own.kv_head * group + (own.first + r) % group;
        long from = first_seen(token.position, options->window);
        whole[r] = (Query){token.pages, token.row, head, from, token.horizon + 1};
        first = MIN(first, from), end = MAX(end, whole[r].to);
        softmaxes[r] = (Softmax){options->sinks ? options->sinks[head] : -INFINITY, 1};
        const float *q = call->q + token.row * call->q_stride + head * kv->key_size;
        stage(tables.staged + r * call->query_stride, q, kv->key_size, kv->bf16);
    }
    memset(tables.mixed, 0, count * stride * sizeof(float));
    int has_next_head = own.ends_group && own.kv_head + 1 < kv->kv_heads;

    for (long start = first / SEGMENT * SEGMENT; start < end; start += SEGMENT) {
        Run run;
        for (long r = 0; r < count; r++) queries[r] = in_segment(whole[r], start);
        while (take_run(&run, queries, count)) score_run(call, tables, run);
        for (long r = 0; r < count; r++) {
            Query *query = queries + r;
            if (!query->to) continue;
            float factor = softmax_weights(softmaxes + r, tables.scores + r * call->score_stride,
                                           query->from, query->to, options->softcap, kv->bf16);
            for (long i = 0; i < stride; i += LANES) AT(tables.mixed + r * stride + i) *= factor;
            query->next = query->from / PAGE;
        }
        while (take_run(&run, queries, count))
            mix_run(call, tables, run, lead_to_keys(kv, whole[run.first], start, has_next_head));
    }
    for (long r = 0; r < count; r++) {
        float *out = call->out + (whole[r].row * options->heads + whole[r].head) * kv->value_size;
        const float *mixed = tables.mixed + r * stride;
        for (long i = 0; i < kv->value_size; i += LANES)
            store_some(out + i, AT(mixed + i) / softmaxes[r].total, kv->value_size - i);
    }
}

/* Divide a group's queries [first, end) into items of up to `most_tiles`. Returns their end. */
static Queries *divide_group(Queries *items, long kv_heads, long first, long end, long most_tiles) {
    long tiles = CEIL_DIV(end - first, TILE_ROWS), parts = CEIL_DIV(tiles, most_tiles);
    for (long head = 0; head < kv_heads; head++)
        for (long part = 0, from = first, to; part < parts; part++, from = to) {
            to = MIN(end, first + tiles * (part + 1) / parts * TILE_ROWS);
            *items++ = (Queries){head, from, to - from, to == end};
        }
    return items;
}

/* Attend over a pool that already holds the batch's KV. `sorted` is from `sort_spans`, for these
   spans with any pages. Returns 0 when out of memory. */
static int attend(const KvLayer *kv, const Attention *options, const Batch *batch,
                  const PageTable *sorted, const float *q, long q_stride, float *out) {
    static Scratch token_scratch, item_scratch, thread_scratch;
    long group = options->heads / kv->kv_heads, threads = thread_pool.threads;
    long tiles = kv->kv_heads * CEIL_DIV(batch->rows * group, TILE_ROWS);
    long most_tiles = MAX(1, MIN(MAX_TILES, tiles / (ITEMS_A_THREAD * threads)));
    Token *tokens = reserve(&token_scratch, batch->rows * sizeof *tokens);
    long most_items = tiles + kv->kv_heads * batch->span_count;
    Queries *items = reserve(&item_scratch, most_items * sizeof *items);
    if (!sorted || !tokens || !items) return 0;
    Queries *end = items;
    long longest = 0;
    for (long s = 0, first = 0, rows = 0; s < batch->span_count; s++) {
        Span span = batch->spans[sorted[s].span];
        const int32_t *pages = batch->pages + span.first_page;
        for (long r = 0; r < span.rows; r++) {
            long row = span.first_row + r, at = span.position + r;
            tokens[rows++] = (Token){pages, row, at, batch->horizons ? batch->horizons[row] : at};
        }
        longest = MAX(longest, span.position + span.rows);
        int is_last = s + 1 == batch->span_count;
        if (!is_last && are_grouped(batch, span, batch->spans[sorted[s + 1].span], options->window))
            continue;
        end = divide_group(end, kv->kv_heads, first * group, rows * group, most_tiles);
        first = rows;
    }
    AttentionCall call = {
        .kv = kv, .options = options, .tokens = tokens, .items = items, .q = q, .q_stride = q_stride,
        .out = out, .query_stride = ROUND_UP(kv->key_size, 16),
        /* Room for a tile past the end, and an odd number of cache lines. */
        .score_stride = ROUND_UP(MIN(longest, SEGMENT), 32) + 80,
    };
    long row_floats = call.query_stride + value_stride(kv) + call.score_stride;
    call.thread_floats = ROUND_UP(most_tiles * TILE_ROWS * row_floats, 16);
    if (!(call.scratch = reserve(&thread_scratch, threads * call.thread_floats * 4))) return 0;
    parallel(end - items, attend_queries, &call);
    return 1;
}
