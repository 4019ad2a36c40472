/* Print how many pages the runs read, for one query of each span on standard input.

   A span is its position and then its page table. The argument is the window. */
#define LANES 4
#include <stdio.h>

#include "sharing.h"

int main(int count, char **arguments) {
    static Span spans[64];
    static int32_t pages[64 * 64];
    static Query queries[64];
    Batch batch = {spans, pages};
    int position, used = 0;
    for (; scanf("%d", &position) == 1; batch.span_count++) {
        spans[batch.span_count] = (Span){batch.span_count, 1, position, used};
        for (int page = 0; page <= position / PAGE; page++)
            if (scanf("%d", pages + used++) != 1) return 1;
    }
    const PageTable *sorted = sort_spans(&batch);
    long window = atol(arguments[1]), reads = 0;
    for (long s = 0, size = 0; s < batch.span_count; s++) {
        Span span = spans[sorted[s].span];
        long from = first_seen(span.position, window);
        queries[size++] = (Query){sorted[s].pages, s, 0, from, span.position + 1, from / PAGE};
        if (s + 1 < batch.span_count && are_grouped(&batch, span, spans[sorted[s + 1].span], window))
            continue;
        for (Run run; take_run(&run, queries, size);) reads += CEIL_DIV(run.to - run.from, PAGE);
        size = 0;
    }
    printf("%ld\n", reads);
}
