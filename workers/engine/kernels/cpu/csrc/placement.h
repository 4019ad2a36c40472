/* Keeping the pool's threads on different CPUs.

   A scheduler that packs work onto few CPUs, as in some virtual machines, wakes a helper beside its
   caller and leaves it there for seconds, at half the speed. Pinning would cure that, but several
   workers may share a machine. So a thread only steps aside, and stays free to be moved. */
#pragma once
#include <sched.h>
#include <stdatomic.h>
#include <time.h>

#define MAX_THREADS 256

#ifdef __linux__
/* Where the scheduler has good reasons, it brings the thread back. Do not fight it often. */
#define NANOSECONDS_BETWEEN_MOVES 5000000

/* Where each thread last worked, counting from 1. */
static _Atomic int last_cpus[MAX_THREADS];

static int note_cpu(int thread) {
    int cpu = sched_getcpu() + 1;
    if (last_cpus[thread] != cpu) last_cpus[thread] = cpu;
    return cpu;
}

static int may_move_now(void) {
    static _Thread_local long long next;
    struct timespec time;
    clock_gettime(CLOCK_MONOTONIC, &time);
    long long now = time.tv_sec * 1000000000LL + time.tv_nsec;
    if (now < next) return 0;
    next = now + NANOSECONDS_BETWEEN_MOVES;
    return 1;
}

/* If an earlier thread is on this CPU, move to an allowed one that none of the pool is on. */
static void step_aside(int thread, int threads) {
    int cpu = note_cpu(thread), is_shared = 0;
    for (int i = 0; i < thread; i++) is_shared |= last_cpus[i] == cpu;
    cpu_set_t allowed, vacant;
    if (!is_shared || !may_move_now() || sched_getaffinity(0, sizeof allowed, &allowed)) return;
    vacant = allowed;
    for (int i = 0; i < threads; i++)
        if (last_cpus[i]) CPU_CLR(last_cpus[i] - 1, &vacant);
    if (!CPU_COUNT(&vacant) || sched_setaffinity(0, sizeof vacant, &vacant)) return;
    note_cpu(thread);
    sched_setaffinity(0, sizeof allowed, &allowed);
}
#else
static int note_cpu(int thread) { return 0; }
static void step_aside(int thread, int threads) {}
#endif
