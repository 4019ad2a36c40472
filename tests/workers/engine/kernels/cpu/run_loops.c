/* Run parallel loops of many sizes, and print how many items did not run exactly once. */
#define LANES 4
#include <stdio.h>

#include "threads.h"

#define MAX_ITEMS 300

static _Atomic int runs[2 * MAX_ITEMS];

static void count_run(const void *context, long item, int thread) {
    if (item % 97 == 96) sched_yield(); /* so that others take from this thread's run */
    runs[item]++;
}

int main(int count, char **arguments) {
    long threads = grow_thread_pool(atol(arguments[1])), wrong = 0;
    for (long loop = 0; loop < 5000; loop++) {
        long items = loop * 131 % MAX_ITEMS;
        parallel(items, count_run, NULL);
        for (long i = 0; i < 2 * MAX_ITEMS; i++) wrong += atomic_exchange(runs + i, 0) != (i < items);
    }
    printf("%ld %ld\n", threads, wrong);
}
