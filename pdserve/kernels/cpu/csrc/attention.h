// Paged causal attention, one routine for prefill and decode.
//
// Pages stay token-major; each block of keys is transposed here.
#pragma once

#include "rounded_attention.h"
#include "attention_plan.h"
#include "head_task.h"
#include "panels.h"

template <class T>
class VectorHeadTask : HeadTask<T> {
  using Task = HeadTask<T>;
  using Task::begin, Task::end, Task::first_key, Task::in_block, Task::key_end, Task::keys, Task::next_keys;
  using Task::dim, Task::LINE, Task::op, Task::padded, Task::padded_values, Task::rows, Task::transposed;
  using Task::peaks, Task::queries, Task::results, Task::scores, Task::totals;

 public:
  VectorHeadTask(const Attention& op, const HeadWork& work)
      : Task(op, work, W, TILE_ROWS) {}

  void run() {
    const float scale = op.scale * this->unit * LOG2_E;
    for (i64 row = 0; row < rows; row++)
      for (i64 i = 0; i < dim; i += W)
        store(queries + row * padded + i, load(op.q + this->offset(row) + i, dim - i) * scale);
    const i64 tiles = ceil_div(rows, TILE_ROWS);
    this->each_block([&] {
      stage();
      for (i64 t = 0; t < tiles; t++) {
        const i64 row = cut(rows, tiles, t);
        with_constant<TILE_ROWS>(cut(rows, tiles, t + 1) - row, [&](auto R) { attend<R()>(row); });
      }
    });
  }

 private:
  static constexpr bool BY_LINES = TRANSPOSES_LINES && sizeof(T) == 2;

  // Transposes the block's keys and finds its values.
  void stage() {
    constexpr int E = 16 / sizeof(T), KEYS = E * STRIP_GROUPS;
    const i64 from = in_block(begin), to = in_block(end), dim = this->dim, to_value = this->to_value;
    T* const target = transposed;
    for (i64 key = from / KEYS * KEYS; key < to; key += KEYS) {
      const T* const* source = keys + key;
      i64 d = 0;
      if constexpr (BY_LINES)
        for (; d + LINE <= dim; d += LINE) transpose_lines(source, d, target + d * BLOCK + key, BLOCK);
      for (; d + E <= dim; d += E) {
        Strip a[E], b[E];
        UNROLL for (int i = 0; i < E; i++) a[i] = strip(source[i] + d, source[KEYS - E + i] + d);
        UNROLL for (int round = 1; round < E; round *= 2) {
          UNROLL for (int i = 0; i < E / 2; i++) interleave<sizeof(T)>(a[i], a[i + E / 2], b[2 * i], b[2 * i + 1]);
          UNROLL for (int i = 0; i < E; i++) a[i] = b[i];
        }
        UNROLL for (int i = 0; i < E; i++) memcpy(target + (d + i) * BLOCK + key, &a[i], sizeof(Strip));
        // Four turns of this loop cover a cache line of each value; each turn asks for a quarter.
        UNROLL for (int i = 0; i < KEYS / 4; i++) __builtin_prefetch(source[d / E % 4 * (KEYS / 4) + i] + to_value + d);
      }
      for (; d < dim; d++)
        for (int i = 0; i < KEYS; i++) target[d * BLOCK + key + i] = source[i][d];
    }
    for (i64 key = from; key < to; key++) {
      values[key] = keys[key] + to_value;
      if (dim == padded) continue;
      T* copy = padded_values + key * padded;
      std::fill(std::copy_n(values[key], dim, copy), copy + padded, T{});
      values[key] = copy;
    }
  }

  template <int R>
  void attend(i64 row) {
    constexpr int N = R == 1 ? 8 : R <= 3 ? 4 : 2;
    const i64 from = in_block(first_key(row)), to = in_block(key_end(row + R - 1));
    if (from >= to) return;
    for (i64 key = from / (N * W) * (N * W); key < to; key += N * W) score<R, N>(row, key);
    for (int r = 0; r < R; r++) soften(row + r, scores + r * BLOCK, from / W * W, round_up(to, W));
    mix<R, N>(row, 0, from, to);
  }

  template <int R, int N>
  __attribute__((noinline)) void score(i64 row, i64 key) {
    Vec sums[R][N] = {};
    const T* source = transposed + key;
    const T* const* coming = (BY_LINES ? values : next_keys) + key;  // `stage` fetches values only strip by strip
    accumulate(sums, queries + row * padded, padded, 0, dim, [=](i64 d, int n) LAMBDA {
      // Short tiles are decode steps, which wait for memory. They fetch what comes next as they go.
      if (R < TILE_ROWS && n * W % LINE == 0) __builtin_prefetch(coming[d & (N * W - 1)] + (d & -(N * W)) + n * W);
      return load(source + d * BLOCK + n * W);
    });
    float* target = scores + key;
    UNROLL for (int r = 0; r < R; r++)
      UNROLL for (int n = 0; n < N; n++) store(target + r * BLOCK + n * W, sums[r][n]);
  }

  // Turns a row's scores into weights, and rescales what the earlier blocks gave.
  INLINE void soften(i64 row, float* score, i64 from, i64 to) {
    this->confine(row, score, from, to, op.softcap * LOG2_E);
    Vec highest = splat(peaks[row]);
    for (i64 key = from; key < to; key += W) highest = vmax(load(score + key), highest);
    const float peak = largest(highest);
    if (peak != peaks[row]) this->raise_peak(row, peak);
    Vec total = load(totals + row * W);
    for (i64 key = from; key < to; key += W) {
      const Vec weight = exp2(load(score + key) - peak);
      store(score + key, weight);
      total += weight;
    }
    store(totals + row * W, total);
  }

  // Adds the weighted values to dimensions from `d` on, N vectors at a time, then fewer.
  template <int R, int N>
  __attribute__((noinline)) void mix(i64 row, i64 d, i64 from, i64 to) {
    const i64 padded = this->padded;
    for (; d + N * W <= padded; d += N * W) {
      float* result = results + row * padded + d;
      Vec sums[R][N];
      UNROLL for (int r = 0; r < R; r++)
        UNROLL for (int n = 0; n < N; n++) sums[r][n] = load(result + r * padded + n * W);
      accumulate(sums, scores, BLOCK, from, to, [this, d](i64 key, int n) LAMBDA {
        // Where `score` has asked for these too, that makes decoding attention a fifth faster on Zen 3.
        if (R < TILE_ROWS && n * W % LINE == 0) __builtin_prefetch(next_keys[key] + d + n * W);
        return load(values[key] + d + n * W);
      });
      UNROLL for (int r = 0; r < R; r++)
        UNROLL for (int n = 0; n < N; n++) store(result + r * padded + n * W, sums[r][n]);
    }
    if constexpr (N > 1)
      if (d < padded) mix<R, N / 2>(row, d, from, to);
  }

  const T* values[BLOCK] = {};
};

EXPORT void pd_attention(Threads& threads, const Attention& op) {
  const AttentionPlan plan(op, threads.count());
  threads.run(plan.tasks.size(), [&](i64 task) {
    const HeadWork& work = plan.tasks[task].work;
    with_type(op.dtype, [&](auto type) {
      using T = std::conditional_t<std::is_same_v<decltype(type), e4m3>, f16, decltype(type)>;
      if constexpr (PAIRED<Bfloat> && sizeof(T) == 2)
        if (op.rounded) return RoundedHeadTask<T>(op, work).run();
      VectorHeadTask<T>(op, work).run();
    });
  });
}
