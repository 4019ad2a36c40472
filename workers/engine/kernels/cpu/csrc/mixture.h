/* A mixture of experts. Mixture in kernels/interface.py says what its fields mean.

   The rows are sorted by expert, so each expert that any row chose is one linear call, and all the
   experts share their parallel loops. A row's results are added in the order of its own choices,
   so the sum does not depend on what shares its batch. */
#pragma once
#include "linear.h"

typedef struct { Linear gate_up, down; } Mlp;

typedef struct {
    Linear router, shared_gate; /* A gate that is left out has no outputs. */
    const Mlp *experts;         /* one for each of the router's outputs, and then any shared one */
    long chosen, renormalizes, has_shared;
} Mixture;

/* One of a row's experts. `place` is the row's number once all are sorted by expert. */
typedef struct {
    int32_t expert, place;
    float weight;
} Choice;

typedef struct {
    const Mixture *mixture;
    const float *x, *norm;
    long width, choice_count; /* of a row */
    float eps, *normed, *logits, *gates, *results, *out;
    Choice *choices;
} MixtureCall;

static void norm_input(const void *context, long row, int thread) {
    const MixtureCall *call = context;
    long at = row * call->width;
    rms_norm(call->normed + at, call->x + at, call->norm, call->width, call->eps);
}

static void choose_experts(const void *context, long row, int thread) {
    const MixtureCall *call = context;
    const Mixture *mixture = call->mixture;
    long experts = mixture->router.outputs, chosen = mixture->chosen;
    const float *logits = call->logits + row * experts;
    Choice *best = call->choices + row * call->choice_count;
    /* An insertion sort names valid experts even when the logits are NaN. */
    for (long expert = 0; expert < experts; expert++) {
        long at = MIN(expert, chosen);
        for (; at && logits[expert] > logits[best[at - 1].expert]; at--)
            if (at < chosen) best[at] = best[at - 1];
        if (at < chosen) best[at].expert = expert;
    }
    float max = logits[best->expert], total = 0;
    for (long i = 0; i < chosen; i++) total += best[i].weight = expf(logits[best[i].expert] - max);
    if (!mixture->renormalizes) {
        vec sum = {0};
        for (long i = 0; i < experts; i += LANES)
            sum += exponential(load_some(logits + i, experts - i, -INFINITY) - max);
        total = sum_of(sum);
    }
    for (long i = 0; i < chosen; i++) best[i].weight /= total;
    if (!mixture->has_shared) return;
    best[chosen].expert = experts;
    best[chosen].weight = mixture->shared_gate.outputs ? 1 / (1 + expf(-call->gates[row])) : 1;
}

static void mix_results(const void *context, long row, int thread) {
    const MixtureCall *call = context;
    const Choice *choices = call->choices + row * call->choice_count;
    for (long i = 0; i < call->width; i += LANES) {
        long left = call->width - i;
        vec sum = {0};
        for (long c = 0; c < call->choice_count; c++) {
            const float *result = call->results + choices[c].place * call->width;
            sum += load_some(result + i, left, 0) * choices[c].weight;
        }
        store_some(call->out + row * call->width + i, sum, left);
    }
}

/* Give each choice its place, and note each place's row. Each expert's places end at `ends`. */
static void sort_choices(const MixtureCall *call, long rows, long experts, int32_t *sources,
                         int32_t *ends) {
    long count = rows * call->choice_count;
    memset(ends, 0, (experts + 1) * sizeof *ends);
    for (long i = 0; i < count; i++) ends[call->choices[i].expert + 1]++;
    for (long expert = 0; expert < experts; expert++) ends[expert + 1] += ends[expert];
    for (long i = 0; i < count; i++) {
        Choice *choice = call->choices + i;
        choice->place = ends[choice->expert]++;
        sources[choice->place] = i / call->choice_count;
    }
}

/* Fill `results` with what the experts make of their rows. Returns 0 when out of memory. */
static int run_experts(const MixtureCall *call, long rows) {
    static Scratch number_scratch, call_scratch, wide_scratch;
    const Mixture *mixture = call->mixture;
    long experts = mixture->router.outputs + mixture->has_shared, places = rows * call->choice_count;
    int32_t *sources = reserve(&number_scratch, (places + experts + 1) * 4);
    LinearCall *ups = reserve(&call_scratch, 2 * experts * sizeof *ups);
    if (!sources || !ups) return 0;
    int32_t *ends = sources + places;
    sort_choices(call, rows, experts, sources, ends);
    LinearCall *downs = ups + experts;
    long used = 0, wide_floats = 0;
    for (long expert = 0, first = 0; expert < experts; first = ends[expert++]) {
        const Mlp *mlp = mixture->experts + expert;
        long count = ends[expert] - first;
        if (!count) continue;
        ups[used] = (LinearCall){
            &mlp->gate_up, call->normed, .rows = count, .sources = sources + first,
        };
        downs[used++] = (LinearCall){
            &mlp->down, .rows = count, .out = call->results + first * call->width,
        };
        wide_floats += count * mlp->down.inputs;
    }
    float *wide = reserve(&wide_scratch, wide_floats * 4);
    if (!wide) return 0;
    for (long i = 0; i < used; wide += downs[i].rows * downs[i].layer->inputs, i++)
        downs[i].x = ups[i].out = wide;
    return apply_all(ups, used) && apply_all(downs, used);
}

/* out = mixture(norm(x)). There must be a row. Returns 0 when out of memory. */
static int apply_mixture(const Mixture *mixture, const float *x, long rows, const float *norm,
                         float eps, float *out) {
    static Scratch logit_scratch, choice_scratch, result_scratch;
    long width = mixture->router.inputs, experts = mixture->router.outputs;
    long choice_count = mixture->chosen + mixture->has_shared;
    MixtureCall call = {
        .mixture = mixture, .x = x, .norm = norm, .width = width, .choice_count = choice_count,
        .eps = eps, .out = out, .normed = out, /* which is not needed once there are results */
        .logits = reserve(&logit_scratch, rows * (experts + 1) * 4),
        .choices = reserve(&choice_scratch, rows * choice_count * sizeof(Choice)),
        .results = reserve(&result_scratch, rows * choice_count * width * 4),
    };
    if (!call.logits || !call.choices || !call.results) return 0;
    call.gates = call.logits + rows * experts;
    parallel(rows, norm_input, &call);
    LinearCall routers[] = {
        {&mixture->router, call.normed, .out = call.logits, .rows = rows},
        {&mixture->shared_gate, call.normed, .out = call.gates, .rows = rows},
    };
    if (!apply_all(routers, mixture->shared_gate.outputs ? 2 : 1)) return 0;
    parallel(rows, choose_experts, &call);
    if (!run_experts(&call, rows)) return 0;
    parallel(rows, mix_results, &call);
    return 1;
}
