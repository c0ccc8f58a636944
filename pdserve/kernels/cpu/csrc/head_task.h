// What both kinds of attention share: a task's rows, its walk through the pages, and its running softmax.
//
// Keys are taken in blocks that start at multiples of BLOCK, whatever the page size or chunk.
// A masked key adds exactly nothing, so a query's result is the same alone or inside any tile.
//
// An FP8 pool takes the float16 routines: each block is first upcast into the task's own memory.
#pragma once

#include <cmath>

#include "threads.h"
#include "tile.h"

constexpr i64 BLOCK = 128;

struct Attention {
  const i64* sequences;
  const float* q;
  const void* pool;  // (page, head, key or value, token, dim)
  const int32_t *starts, *lengths, *page_starts, *pages;
  float* out;
  i64 heads, kv_heads, dim, page_size, window;
  Dtype dtype;
  double scale, softcap;
  const float *sinks, *gate;
  i64 rounded;  // only with MATRIX, and a pool that is not float32
};

// A run of one sequence's tokens, with every query head that reads one KV head.
template <class T>
class HeadTask {
 protected:
  // Its memory has room for whole tiles of `tall` rows and `wide` dimensions.
  HeadTask(const Attention& op, i64 sequence, i64 head, i64 token, i64 tokens, i64 wide, i64 tall)
      : op(op), head(head), token(token), group(op.heads / op.kv_heads), rows(tokens * group),
        dim(op.dim), padded(round_up(op.dim, wide)), page_start(op.page_starts[sequence]),
        position(op.lengths[sequence] - (op.starts[sequence + 1] - token)),
        begin(first_key(0)), end(position + tokens), is_fp8(std::is_same_v<T, f16> && op.dtype == FLOAT8),
        to_value((is_fp8 ? BLOCK : op.page_size) * dim), unit(is_fp8 ? E4M3_TO_F16_DIVISOR : 1) {
    const i64 height = round_up(rows, tall), floats = height * (2 * padded + W) + round_up(rows, W) + tall * BLOCK;
    const i64 items = (is_fp8 ? 4 : 2) * padded * BLOCK;
    queries = reinterpret_cast<float*>(scratch(floats * sizeof(float) + items * sizeof(T)));
    results = queries + height * padded;
    totals = results + height * padded;
    peaks = totals + height * W;
    scores = peaks + round_up(rows, W);
    transposed = reinterpret_cast<T*>(queries + floats);
    padded_values = transposed + padded * BLOCK;
    upcast = padded_values + padded * BLOCK;
  }

  // Runs `body` with `keys` set for each block, then writes the output.
  template <class Body>
  INLINE void each_block(Body body) {
    std::fill_n(results, rows * padded, 0.f), std::fill_n(totals, rows * W, 0.f);
    std::fill_n(peaks, rows, -1e30f);
    if (op.sinks)
      for (i64 row = 0; row < rows; row++)
        peaks[row] = op.sinks[head * group + row % group] * LOG2_E, totals[row * W] = 1;

    locate(begin / BLOCK * BLOCK, next_keys);
    for (const T* key : next_keys)
      for (i64 d = 0; d < dim; d += LINE) __builtin_prefetch(key + d);
    for (block = begin / BLOCK * BLOCK; block < end; block += BLOCK) {
      std::copy_n(next_keys, BLOCK, keys);
      if (block + BLOCK < end) locate(block + BLOCK, next_keys);
      if constexpr (std::is_same_v<T, f16>)
        if (is_fp8) upcast_block();
      body();
    }
    for (i64 row = 0; row < rows; row++) {
      const float inverse = unit / sum(load(totals + row * W));
      const i64 at = offset(row);
      for (i64 i = 0; i < dim; i += W) {
        Vec result = load(results + row * padded + i) * inverse;
        if (op.gate) result *= sigmoid(load(op.gate + at + i, dim - i));
        store(op.out + at + i, result, dim - i);
      }
    }
  }

  i64 offset(i64 row) const { return ((token + row / group) * op.heads + head * group + row % group) * dim; }
  i64 key_end(i64 row) const { return position + uint32_t(row) / uint32_t(group) + 1; }
  i64 first_key(i64 row) const { return op.window ? std::max<i64>(0, key_end(row) - op.window) : 0; }
  i64 in_block(i64 key) const { return std::clamp<i64>(key - block, 0, BLOCK); }

  // Where each key of a block lies. Keys that no query sees repeat a neighbour, to be masked.
  void locate(i64 start, const T** table) const {
    const i64 from = std::max(begin, start), to = std::min(end, start + BLOCK);
    const i64 key_bytes = dim * item_bytes(op.dtype), size = 2 * op.page_size * key_bytes;
    for (i64 key = from, page = from / op.page_size, slot = from % op.page_size; key < to; page++, slot = 0) {
      const char* base = static_cast<const char*>(op.pool) + (op.pages[page_start + page] * op.kv_heads + head) * size;
      for (; slot < op.page_size && key < to; slot++, key++)
        table[key - start] = reinterpret_cast<const T*>(base + slot * key_bytes);
    }
    std::fill(table, table + (from - start), table[from - start]);
    std::fill(table + (to - start), table + BLOCK, table[to - start - 1]);
  }

  // Upcasts the block's FP8 keys and values, and points `keys` at the copies. Meanwhile it fetches the next values.
  __attribute__((noinline)) void upcast_block() {
    const i64 from = in_block(begin), to = in_block(end), dim = this->dim, to_stored_value = op.page_size * dim;
    for (i64 key = from; key < to; key++) {
      const e4m3* stored = reinterpret_cast<const e4m3*>(keys[key]);
      const e4m3* next_value = reinterpret_cast<const e4m3*>(next_keys[key]) + to_stored_value;
      for (i64 d = 0; d < dim; d += 64) __builtin_prefetch(next_value + d);
      e4m3_to_f16(stored, upcast + key * dim, dim);
      e4m3_to_f16(stored + to_stored_value, upcast + (BLOCK + key) * dim, dim);
    }
    for (i64 key = 0; key < BLOCK; key++) keys[key] = upcast + std::clamp(key, from, to - 1) * dim;
  }

  // Caps a row's scores, if the model does, at a limit that is in their own units. Then masks them.
  INLINE void confine(i64 row, float* score, i64 from, i64 to, float limit) const {
    if (op.softcap)
      for (i64 key = from; key < to; key += W) store(score + key, softcap(load(score + key), limit));
    for (i64 key = from, seen = in_block(first_key(row)); key < seen; key++) score[key] = -INFINITY;
    for (i64 key = std::max(from, in_block(key_end(row))); key < to; key++) score[key] = -INFINITY;
  }

  // Rescales what the earlier blocks gave.
  INLINE void raise_peak(i64 row, float peak) {
    const Vec shrink = exp2(splat(peaks[row] - peak));
    float* result = results + row * padded;
    for (i64 i = 0; i < padded; i += W) store(result + i, load(result + i) * shrink);
    store(totals + row * W, load(totals + row * W) * shrink);
    peaks[row] = peak;
  }

  static constexpr i64 LINE = 64 / sizeof(T);
  const Attention& op;
  const i64 head, token, group, rows, dim, padded;
  const i64 page_start;
  const i64 position, begin, end;  // of the first query; the keys that any query sees
  const bool is_fp8;
  const i64 to_value;  // from an entry of `keys` to its value
  const float unit;    // what a 1 among those keys and values stands for
  i64 block = 0;
  float *queries, *results, *totals, *peaks, *scores;
  T *transposed, *padded_values, *upcast;
  const T *keys[BLOCK], *next_keys[BLOCK];
};
