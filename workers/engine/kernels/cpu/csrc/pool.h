/* The paged KV pool, and where a batch's rows lie in it.

   For each head, a page holds keys as [step of the head's size][token] and then values as
   [step of the tokens][column]. Both of attention's products are then tiles. */
#pragma once
#include "tile.h"

#define PAGE 16

typedef struct {
    word *pool;
    long kv_heads, key_size, value_size, bf16;
} KvLayer;

typedef struct { int32_t first_row, rows, position, first_page; } Span;

typedef struct {
    const Span *spans;
    const int32_t *pages;
    const int64_t *slots;
    long span_count, rows;
    /* What images change, as ImageRows in batch.py has it. Without images, all are NULL or 0. */
    const int32_t *horizons, *rope_positions;
    const int64_t *image_rows;
    const float *image_states;
    long image_row_count;
} Batch;

INLINE long key_words(const KvLayer *kv) { return steps_for(kv->key_size, kv->bf16) * PAGE; }
INLINE long value_stride(const KvLayer *kv) { return ROUND_UP(kv->value_size, 2 * LANES); }
INLINE long head_words(const KvLayer *kv) {
    return key_words(kv) + steps_for(PAGE, kv->bf16) * value_stride(kv);
}
INLINE long words_a_page(const KvLayer *kv) { return kv->kv_heads * head_words(kv); }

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

/* Rows [first, last) of an item that writes KV: pairs of tokens that share a word stay together. */
#define ROWS_TO_WRITE 8
INLINE long write_boundary(const Batch *batch, long item) {
    long row = MIN(batch->rows, item * ROWS_TO_WRITE);
    return row > 0 && row < batch->rows && batch->slots[row] % 2 ? row + 1 : row;
}
