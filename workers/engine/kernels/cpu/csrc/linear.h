/* A linear layer, with the norm before it and the activation or residual after it. */
#pragma once
#include "dense_linear.h"
#include "quantized_linear.h"
#include "threads.h"

typedef struct {
    union { DenseCall dense; QuantizedCall quantized; };
    int is_quantized;
    Work start; /* the sum of what the calls before it need */
} Planned;

/* Calls that share their loops. One more than `count` is planned, which starts where they end. */
typedef struct {
    const Planned *calls;
    long count, scratch_floats;
    float *scratch;
} LinearCalls;

/* Find the call that has this item of a loop. */
INLINE const Planned *call_of(const LinearCalls *all, int loop, long item) {
    const Planned *call = all->calls;
    for (long left = all->count; left > 1; left -= left / 2)
        if (call[left / 2].start.items[loop] <= item) call += left / 2;
    return call;
}

static void stage_item(const void *context, long item, int thread) {
    const LinearCalls *all = context;
    const Planned *call = call_of(all, STAGING, item);
    item -= call->start.items[STAGING];
    if (!call->is_quantized) stage_rows(&call->dense, item);
    else quantize_rows(&call->quantized, item, all->scratch + thread * all->scratch_floats);
}

static void multiply_item(const void *context, long item, int thread) {
    const LinearCalls *all = context;
    const Planned *call = call_of(all, MULTIPLYING, item);
    long own = item - call->start.items[MULTIPLYING];
    if (call->is_quantized) return multiply_columns(&call->quantized, own);
    /* What follows a call's weights, or a thread's run of them, must not be fetched. */
    long run_end = run_start(all->calls[all->count].start.items[MULTIPLYING], thread + 1);
    int is_last = item + 1 == call[1].start.items[MULTIPLYING] || item + 1 == run_end;
    multiply_pair(&call->dense, own, is_last);
}

/* Run calls that do not depend on each other. Each must have a row. Returns 0 when out of memory. */
static int apply_all(const LinearCall *calls, long count) {
    static Scratch plan_scratch, staged_scratch, thread_scratch;
    Planned *planned = reserve(&plan_scratch, (count + 1) * sizeof *planned);
    if (!planned) return 0;
    LinearCalls all = {planned, count};
    Work total = {0};
    for (long i = 0; i < count; i++) {
        Planned *call = planned + i;
        call->start = total;
        call->is_quantized = calls[i].layer->parts != NULL;
        Work work = call->is_quantized ? plan_quantized(&call->quantized, calls[i])
                                       : plan_dense(&call->dense, calls[i]);
        EACH(loop, 2) total.items[loop] += work.items[loop];
        total.bytes += ROUND_UP(work.bytes, 64);
        all.scratch_floats = MAX(all.scratch_floats, 2 * calls[i].layer->inputs);
    }
    planned[count].start = total;
    char *staged = reserve(&staged_scratch, total.bytes);
    all.scratch = reserve(&thread_scratch, thread_pool.threads * all.scratch_floats * 4);
    if (!staged || !all.scratch) return 0;
    for (Planned *call = planned; call < planned + count; call++) {
        if (call->is_quantized) call->quantized.staged = (Activations *)(staged + call->start.bytes);
        else call->dense.staged = (float *)(staged + call->start.bytes);
    }
    parallel(total.items[STAGING], stage_item, &all);
    parallel(total.items[MULTIPLYING], multiply_item, &all);
    return 1;
}

/* out = layer(norm(x)), or out += that. `norm` may be NULL. Returns 0 when out of memory. */
static int apply(const Linear *layer, const float *x, long rows, const float *norm, float eps,
                 float *out, long add) {
    return !rows || apply_all(&(LinearCall){layer, x, norm, eps, out, rows, add}, 1);
}

/* Gather one row of a weight, as an embedding does. */
EXPORT long look_up(const Linear *table, long row, float *out) {
    if (table->parts) {
        dequantize_row(table->parts, row, out);
        return 1;
    }
    long steps = steps_for(table->inputs, table->bf16);
    const word *column = table->weights + row / PANEL * steps * PANEL + row % PANEL;
    for (long i = 0; i < table->inputs; i++) {
        uint32_t bits = column[(table->bf16 ? i / 2 : i) * PANEL];
        ((word *)out)[i] = !table->bf16 ? bits : i % 2 ? bits & 0xffff0000u : bits << 16;
    }
    return 1;
}
