// What both kinds of attention share: a task's rows, its walk through the pages, and its running softmax.
//
// Keys are taken in blocks that start at multiples of BLOCK, whatever the page size or chunk.
// A masked key adds exactly nothing, so a query's result is the same alone or inside any tile.
//
// The softmax starts afresh at each multiple of SEGMENT, and the segments are merged in order. So threads can share
// out the keys of one query, and the result is that of a single thread.
//
// An FP8 pool takes the float16 routines: each block is first upcast into the task's own memory.
#pragma once

#include <cmath>

#include "softmax_state.h"
#include "threads.h"
#include "tile.h"

constexpr i64 BLOCK = 128;
constexpr i64 SEGMENT = 512;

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
  i64 rounded;  // only with PAIRS, and a pool that is not float32
  i64 chunked;  // the window starts at a multiple of its size

  // The first key that the query at `position` sees.
  i64 first_key(i64 position) const {
    if (!window) return 0;
    return chunked ? position / window * window : std::max<i64>(0, position + 1 - window);
  }
};

// A head whose segments several tasks share. The last of them to finish merges them all.
struct SplitHead {
  std::atomic<i64> unfinished;
  float* states;  // a `SoftmaxState` for each segment
};

// A run of one sequence's tokens, with every query head that reads one KV head. A *row* is one of those heads of one
// token. `token` is the first token's index in the batch.
struct HeadWork {
  i64 sequence, head, token, tokens;
  i64 first_segment, end_segment;  // counted from the first that any of the tokens sees
  SplitHead* split;                // or null, if those are all
};

template <class T>
class HeadTask {
 protected:
  // Its memory has room for whole tiles of `tall` rows and `wide` dimensions.
  HeadTask(const Attention& op, const HeadWork& work, i64 wide, i64 tall)
      : op(op), work(work), head(work.head), token(work.token), group(op.heads / op.kv_heads),
        rows(work.tokens * group), dim(op.dim), padded(round_up(op.dim, wide)),
        page_start(op.page_starts[work.sequence]),
        position(op.lengths[work.sequence] - (op.starts[work.sequence + 1] - token)),
        begin(first_key(0)), end(position + work.tokens), is_fp8(std::is_same_v<T, f16> && op.dtype == FLOAT8),
        to_value((is_fp8 ? BLOCK : op.page_size) * dim), unit(is_fp8 ? E4M3_TO_F16_DIVISOR : 1) {
    const i64 height = round_up(rows, tall), state = SoftmaxState::floats(height, padded);
    const i64 floats = height * padded + 2 * state + tall * BLOCK, items = (is_fp8 ? 4 : 2) * padded * BLOCK;
    queries = reinterpret_cast<float*>(scratch(floats * sizeof(float) + items * sizeof(T)));
    segment = SoftmaxState(queries + height * padded, rows, height, padded);
    merged = SoftmaxState(segment.results + state, rows, height, padded);
    results = segment.results, totals = segment.totals, peaks = segment.peaks;
    scores = merged.results + state;
    transposed = reinterpret_cast<T*>(queries + floats);
    padded_values = transposed + padded * BLOCK;
    upcast = padded_values + padded * BLOCK;
  }

  // Runs `body` with `keys` set for each block of this task's segments, then writes the output.
  template <class Body>
  INLINE void each_block(Body body) {
    const i64 origin = begin / SEGMENT * SEGMENT, last = std::min(end, origin + work.end_segment * SEGMENT);
    block = std::max(begin / BLOCK * BLOCK, origin + work.first_segment * SEGMENT);
    locate(block, next_keys);
    for (const T* key : next_keys)
      for (i64 d = 0; d < dim; d += LINE) __builtin_prefetch(key + d);

    start_merging();
    for (i64 index = work.first_segment; index < work.end_segment; index++) {
      segment.clear();
      for (; block < std::min(last, origin + (index + 1) * SEGMENT); block += BLOCK) {
        std::copy_n(next_keys, BLOCK, keys);
        if (block + BLOCK < last) locate(block + BLOCK, next_keys);
        if constexpr (std::is_same_v<T, f16>)
          if (is_fp8) upcast_block();
        body();
      }
      work.split ? shared_state(index).copy(segment) : merged.merge(segment);
    }
    if (work.split) {
      if (--work.split->unfinished) return;
      for (i64 index = 0; origin + index * SEGMENT < end; index++) merged.merge(shared_state(index));
    }
    write_output();
  }

  // A sink is the first key, whose value is zero.
  void start_merging() const {
    merged.clear();
    if (!op.sinks) return;
    for (i64 row = 0; row < rows; row++) {
      merged.peaks[row] = op.sinks[head * group + row % group] * LOG2_E;
      merged.totals[row * W] = 1;
    }
  }

  SoftmaxState shared_state(i64 index) const {
    return {work.split->states + index * SoftmaxState::floats(rows, padded), rows, rows, padded};
  }

  void write_output() const {
    for (i64 row = 0; row < rows; row++) {
      const float inverse = unit / sum(load(merged.totals + row * W));
      const i64 at = offset(row);
      for (i64 i = 0; i < dim; i += W) {
        Vec result = load(merged.results + row * padded + i) * inverse;
        if (op.gate) result *= sigmoid(load(op.gate + at + i, dim - i));
        store(op.out + at + i, result, dim - i);
      }
    }
  }

  i64 offset(i64 row) const { return ((token + row / group) * op.heads + head * group + row % group) * dim; }
  i64 key_end(i64 row) const { return position + uint32_t(row) / uint32_t(group) + 1; }
  i64 first_key(i64 row) const { return op.window ? op.first_key(key_end(row) - 1) : 0; }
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
  const HeadWork& work;
  const i64 head, token, group, rows, dim, padded;
  const i64 page_start;
  const i64 position, begin, end;  // of the first query; the keys that any query sees
  const bool is_fp8;
  const i64 to_value;  // from an entry of `keys` to its value
  const float unit;    // what a 1 among those keys and values stands for
  i64 block = 0;
  SoftmaxState segment, merged;
  float *results, *totals, *peaks;  // those of `segment`
  float *queries, *scores;
  T *transposed, *padded_values, *upcast;
  const T *keys[BLOCK], *next_keys[BLOCK];
};
