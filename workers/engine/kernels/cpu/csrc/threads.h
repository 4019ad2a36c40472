/* A parallel loop that tolerates losing a core.

   Redis and the API share the cores with the engine. An OpenMP barrier waits for every thread, so
   one that is descheduled stalls all. Here a loop ends when its items are done: each thread has
   its own run of them, which keeps its memory reads sequential, and then takes from the others. */
#pragma once
#include <pthread.h>
#include <sched.h>
#include <stdatomic.h>
#include <stdlib.h>

#include "placement.h"
#include "vector.h"

#define SPINS_BEFORE_YIELD 64
#define SPINS_BEFORE_SLEEP 512
/* A claim stalls the thread's reads, so it takes one part in so many of what is left of a run.
   A core that is up to so many times slower than the others still ends with them. */
#define CLAIM_SHARE 3

typedef void (*Body)(const void *context, long item, int thread);

static struct {
    /* The next item in the low half and the end in the high half, so one add claims items. */
    struct { _Alignas(64) _Atomic uint64_t bounds; } runs[MAX_THREADS];
    _Alignas(64) _Atomic long done;
    _Alignas(64) _Atomic long loops;
    _Atomic int sleepers, threads;
    Body body;
    const void *context;
} thread_pool = {.threads = 1};

static pthread_mutex_t sleep_lock = PTHREAD_MUTEX_INITIALIZER;
static pthread_cond_t wake = PTHREAD_COND_INITIALIZER;
/* The threads and the scratch memory serve one caller at a time. */
static pthread_mutex_t caller_lock = PTHREAD_MUTEX_INITIALIZER;

INLINE void relax(long spins) {
    if (spins > SPINS_BEFORE_YIELD) sched_yield();
#if defined(__x86_64__)
    __builtin_ia32_pause();
#endif
}

INLINE long run_start(long items, int thread) { return items * thread / thread_pool.threads; }

static void take_items(int thread) {
    long finished = 0;
    int threads = thread_pool.threads;
    for (int i = 0; i < threads; i++) {
        _Atomic uint64_t *bounds = &thread_pool.runs[(thread + i) % threads].bounds;
        for (uint64_t seen = *bounds; (uint32_t)seen < seen >> 32; seen = *bounds) {
            long claim = 1 + ((seen >> 32) - (uint32_t)seen) / CLAIM_SHARE;
            seen = atomic_fetch_add(bounds, claim);
            long item = (uint32_t)seen, end = MIN(item + claim, (long)(seen >> 32));
            /* Holding an item keeps its loop from ending, so `body` is that loop's. */
            for (; item < end; item++, finished++)
                thread_pool.body(thread_pool.context, item, thread);
        }
    }
    if (finished) thread_pool.done += finished;
}

static void *run_helper(void *thread) {
    for (long seen = 0;;) {
        for (long spins = 0; thread_pool.loops == seen && spins < SPINS_BEFORE_SLEEP; spins++)
            relax(spins);
        if (thread_pool.loops == seen) {
            pthread_mutex_lock(&sleep_lock);
            thread_pool.sleepers++;
            while (thread_pool.loops == seen) pthread_cond_wait(&wake, &sleep_lock);
            thread_pool.sleepers--;
            pthread_mutex_unlock(&sleep_lock);
        }
        seen = thread_pool.loops;
        step_aside((int)(intptr_t)thread, thread_pool.threads);
        take_items((int)(intptr_t)thread);
    }
    return NULL;
}

static void parallel(long items, Body body, const void *context) {
    if (items <= 1) {
        if (items) body(context, 0, 0);
        return;
    }
    int threads = thread_pool.threads;
    thread_pool.body = body;
    thread_pool.context = context;
    thread_pool.done = 0;
    for (int i = 0; i < threads; i++)
        thread_pool.runs[i].bounds =
            (uint64_t)run_start(items, i + 1) << 32 | run_start(items, i);
    note_cpu(0);
    thread_pool.loops++;
    if (thread_pool.sleepers) {
        pthread_mutex_lock(&sleep_lock);
        pthread_cond_broadcast(&wake);
        pthread_mutex_unlock(&sleep_lock);
    }
    take_items(0);
    for (long spins = 0; thread_pool.done < items; spins++) relax(spins);
}

/* Start threads until there are this many, if they can be had. Returns how many there are. */
EXPORT long grow_thread_pool(long threads) {
    pthread_mutex_lock(&caller_lock);
    for (pthread_t id; thread_pool.threads < MIN(threads, MAX_THREADS);) {
        if (pthread_create(&id, NULL, run_helper, (void *)(intptr_t)thread_pool.threads)) break;
        pthread_detach(id);
        thread_pool.threads++;
    }
    pthread_mutex_unlock(&caller_lock);
    return thread_pool.threads;
}

/* Working memory that is kept between calls, since fresh pages fault on first touch. */
typedef struct {
    void *memory;
    long bytes;
} Scratch;

static void *reserve(Scratch *scratch, long bytes) {
    if (bytes > scratch->bytes) {
        free(scratch->memory);
        bytes = ROUND_UP(bytes + bytes / 4, 64);
        scratch->memory = aligned_alloc(64, bytes);
        scratch->bytes = scratch->memory ? bytes : 0;
    }
    return scratch->memory;
}
