/* Finding the queries that read the same pages, as those of jobs with a common prefix do.

   Spans are sorted by their page tables, which puts such jobs side by side, and a group within a
   group too. The order and the groups only save reads: a run is checked page by page. */
#pragma once
#include "pool.h"
#include "threads.h"

/* Spans that share less than one part in so many of their pages are better apart, where their
   work divides more evenly among the threads. */
#define LEAST_SHARE 4

typedef struct {
    const int32_t *pages;
    int32_t page_count, span;
} PageTable;

INLINE long first_seen(long position, long window) {
    return window ? MAX(0, position + 1 - window) : 0;
}

/* The first page in [from, to) at which two tables differ, or else the end. */
INLINE long first_difference(const int32_t *a, const int32_t *b, long from, long to) {
    while (from < to && a[from] == b[from]) from++;
    return from;
}

static int compare_tables(const void *first, const void *second) {
    const PageTable *a = first, *b = second;
    int order = memcmp(a->pages, b->pages, MIN(a->page_count, b->page_count) * sizeof *a->pages);
    return order ? order : a->page_count - b->page_count;
}

INLINE long pages_of(Span span) { return CEIL_DIV(span.position + span.rows, PAGE); }

/* Sort the batch's spans. The result is good until the next call, or NULL when out of memory. */
static const PageTable *sort_spans(const Batch *batch) {
    static Scratch scratch;
    PageTable *tables = reserve(&scratch, (batch->span_count + 1) * sizeof *tables);
    if (!tables) return NULL;
    for (long s = 0; s < batch->span_count; s++) {
        Span span = batch->spans[s];
        tables[s] = (PageTable){batch->pages + span.first_page, pages_of(span), s};
    }
    qsort(tables, batch->span_count, sizeof *tables, compare_tables);
    return tables;
}

static int are_grouped(const Batch *batch, Span a, Span b, long window) {
    long from = first_seen(MAX(a.position, b.position), window) / PAGE;
    long to = first_difference(batch->pages + a.first_page, batch->pages + b.first_page, from,
                               MIN(pages_of(a), pages_of(b)));
    return (to - from) * LEAST_SHARE >= MAX(pages_of(a), pages_of(b)) - from;
}

/* One head of one row. It sees the positions [from, to), and its pages before `next` are done. */
typedef struct {
    const int32_t *pages;
    long row, head, from, to, next;
} Query;

/* Neighbouring queries that have the same pages for the positions [from, to). */
typedef struct {
    const int32_t *pages;
    long first, count, from, to;
} Run;

INLINE int has_pages_left(const Query *query) { return query->next * PAGE < query->to; }

/* Take the run that starts earliest, so that each query meets its pages in their order.
   Returns 0 when none is left. */
static int take_run(Run *run, Query *queries, long count) {
    Query *first = NULL, *end = queries + count;
    for (Query *query = queries; query < end; query++)
        if (has_pages_left(query) && (!first || query->next < first->next)) first = query;
    if (!first) return 0;
    long start = first->next, stop = CEIL_DIV(first->to, PAGE), to = first->to;
    /* Stop where a later window begins, so that its query can join the next run. */
    for (Query *query = queries; query < end; query++)
        if (has_pages_left(query) && query->next > start) stop = MIN(stop, query->next);
    Query *last = first + 1;
    for (; last < end && last->next == start && has_pages_left(last); last++) {
        if (last->pages[start] != first->pages[start]) break;
        stop = MIN(stop, CEIL_DIV(last->to, PAGE));
        if (last->pages != last[-1].pages)
            stop = first_difference(first->pages, last->pages, start, stop);
        to = MAX(to, last->to);
    }
    for (Query *query = first; query < last; query++) query->next = stop;
    *run = (Run){first->pages, first - queries, last - first, start * PAGE, MIN(to, stop * PAGE)};
    return 1;
}
