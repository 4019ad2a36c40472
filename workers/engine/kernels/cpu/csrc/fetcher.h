/* Fetching scattered pages a few cache lines at a time, between the tiles that are multiplied.

   Tiles that share a page wait on arithmetic. Spread over all of them, its reading costs little. */
#pragma once
#include "vector.h"

#define LINE_WORDS 16

/* It fetches `words` from each of the pages [page, end), counting from `start` in the first page. */
typedef struct {
    const word *start;
    const int32_t *page, *end;
    long page_words, words, done;
} Fetcher;

INLINE void fetch(Fetcher *fetcher, long words) {
    while (words > 0 && fetcher->page < fetcher->end) {
        const word *page = fetcher->start + *fetcher->page * fetcher->page_words;
        long stop = MIN(fetcher->words, fetcher->done + words);
        for (; fetcher->done < stop; fetcher->done += LINE_WORDS, words -= LINE_WORDS)
            __builtin_prefetch(page + fetcher->done);
        if (fetcher->done >= fetcher->words) fetcher->page++, fetcher->done = 0;
    }
}
