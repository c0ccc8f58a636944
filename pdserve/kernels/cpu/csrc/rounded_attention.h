// Attention in bfloat16, on the matrix unit or with the dot product of AVX-512 BF16. Queries, keys, values and their
// weights are rounded to bfloat16 where they multiply.
//
// A block's keys and values are packed as panels, once for all of a task's rows. Runs of keys start at multiples
// of RUN and a masked key's weight is zero, so here too a query's result is the same alone or among others.
#pragma once

#include "head_task.h"
#include "amx.h"

template <class T>  // f16 or bf16
class RoundedHeadTask : HeadTask<T> {
  using Task = HeadTask<T>;
  using Task::block, Task::first_key, Task::in_block, Task::key_end, Task::keys, Task::next_keys;
  using Task::confine, Task::dim, Task::each_block, Task::offset, Task::op, Task::padded, Task::raise_peak, Task::rows;
  using Task::padded_values, Task::peaks, Task::queries, Task::results, Task::scores, Task::totals, Task::transposed;

 public:
  RoundedHeadTask(const Attention& op, const HeadWork& work)
      : Task(op, work, RUN, STRIP), rounded(reinterpret_cast<bf16*>(queries)),
        key_panels(reinterpret_cast<bf16x2*>(transposed)), value_panels(reinterpret_cast<bf16x2*>(padded_values)) {}

  void run() {
    for (i64 row = 0; row < rows; row++) {
      const float* query = op.q + offset(row);
      for (i64 i = 0; i < padded; i += RUN) store_words(rounded + row * padded + i, rounded_run(query + i, dim - i));
    }
    const ShortStrips short_strips(rows);
    each_block([&] { rows > STRIP ? many_strips() : one_strip(); });
  }

 private:
  static constexpr float SLACK = 8;  // by which a score may pass its row's peak, so that the peak is seldom moved
  static constexpr i64 WEIGHTS_STRIDE = 2 * BLOCK;  // they overwrite the scores

  struct Span { i64 from, to; };

  // The runs of the block that some row from `first` to `last` sees.
  Span seen(i64 first, i64 last) const {
    const i64 from = in_block(first_key(first)), to = in_block(key_end(last));
    return from < to ? Span{from / RUN * RUN, round_up(to, RUN)} : Span{};
  }

  void many_strips() {
    const Span all = seen(0, rows - 1);
    for (i64 key = all.from; key < all.to; key += RUN) {
      pack_keys(key, key_panels + key * padded / 2);
      pack_values(key, value_panels + key * RUN / 2, BLOCK);
    }
    for (i64 row = 0; row < rows; row += STRIP) {
      const i64 count = std::min(STRIP, rows - row);
      const Span span = seen(row, row + count - 1);
      if (span.from == span.to) continue;
      for (i64 key = span.from; key < span.to; key += RUN) score<Kept::ROWS>(row, key, key_panels + key * padded / 2);
      soften(row, count, span);
      mix<Kept::ROWS>(row, span, value_panels + span.from * RUN / 2, BLOCK);
    }
  }

  // Decoding. Each panel is used once, so they take turns in a little memory that stays in the first-level cache.
  void one_strip() {
    const Span all = seen(0, rows - 1);
    for (i64 key = all.from; key < all.to; key += RUN) {
      pack_keys(key, key_panels);
      score<Kept::BOTH>(0, key, key_panels);
    }
    soften(0, rows, all);
    for (i64 key = all.from; key < all.to; key += RUN) {
      pack_values(key, key_panels, RUN);
      mix<Kept::BOTH>(0, {key, key + RUN}, key_panels, RUN);
    }
  }

  // Calls body(key, d, left) for each W keys of a run and each run of their dimensions, of which `left` exist.
  template <class Body>
  INLINE void each_piece(i64 start, Body body) const {
    const i64 dim = this->dim;
    for (i64 key = start; key < start + RUN; key += W)
      for (i64 d = 0; d < dim; d += RUN) dim - d >= RUN ? body(key, d, RUN) : body(key, d, dim - d);
  }

  // Packing keys fetches their values, and packing values the next keys. A core reads fastest from several
  // pages at once, so the W lines that a piece asks for are spread over the block.
  INLINE static void fetch(const T* const* table, uint64_t key, int line, i64 at) {
    constexpr int PLACES = BLOCK / W;
    __builtin_prefetch(table[line % PLACES * W + key / PLACES + line / PLACES] + at);
  }

  __attribute__((noinline)) void pack_keys(i64 start, bf16x2* panel) const {
    const i64 to_value = this->to_value;
    each_piece(start, [=](i64 key, i64 d, i64 left) LAMBDA {
      Bits words[W];
      UNROLL for (int i = 0; i < W; i++) {
        fetch(keys, key, i, to_value + d);
        words[i] = rounded_run(keys[key + i] + d, left);
      }
      transpose(words);
      UNROLL for (int i = 0; i < W; i++) store_words(panel + (d / 2 + i) * RUN + key - start, words[i]);
    });
  }

  // Into a panel for each run of dimensions. Each has room for `depth` keys.
  __attribute__((noinline)) void pack_values(i64 start, bf16x2* panels, i64 depth) const {
    const i64 to_value = this->to_value;
    each_piece(start, [=](i64 key, i64 d, i64 left) LAMBDA {
      bf16x2* const target = panels + (d * depth + (key - start) * RUN) / 2;
      UNROLL for (int i = 0; i < W; i += 2) {
        fetch(next_keys, key, i, d), fetch(next_keys, key, i + 1, d);
        const T *even = keys[key + i] + to_value + d, *odd = keys[key + i + 1] + to_value + d;
        store_words(target + i * W, paired(load(even, left), load(odd, left)));
        store_words(target + i * W + W, left > W ? paired(load(even + W, left - W), load(odd + W, left - W)) : Bits{});
      }
    });
  }

  // c = a @ panel, or with ADD c += a @ panel, for the strip that starts at `row`.
  template <bool ADD, Kept KEPT>
  INLINE void multiply_strip(i64 row, float* c, i64 c_stride, const bf16* a, i64 a_stride, const bf16x2* panel,
                             i64 runs) {
    if constexpr (HAS_MATRIX) {
      multiply<1, ADD, KEPT>(c, c_stride, a, a_stride, panel, runs, [](i64) {});
    } else {
      const i64 count = std::min(STRIP, rows - row);
      for (i64 r = 0; r < count; r += TILE_ROWS)
        with_constant<TILE_ROWS>(std::min<i64>(TILE_ROWS, count - r), [&](auto R) LAMBDA {
          multiply_tile<R(), ADD>(c + r * c_stride, c_stride, a + r * a_stride, a_stride, panel, runs);
        });
    }
  }

  template <int R, bool ADD>
  __attribute__((noinline)) static void multiply_tile(float* c, i64 c_stride, const bf16* a, i64 a_stride,
                                                      const bf16x2* panel, i64 runs) {
    Vec sums[R][2];
    UNROLL for (int r = 0; r < R; r++)
      UNROLL for (int n = 0; n < 2; n++) sums[r][n] = ADD ? load(c + r * c_stride + n * W) : Vec{};
    accumulate(sums, reinterpret_cast<const bf16x2*>(a), a_stride / 2, 0, runs * RUN / 2,
               [=](i64 k, int n) LAMBDA { return read<Bits>(panel + k * RUN + n * W); });
    UNROLL for (int r = 0; r < R; r++)
      UNROLL for (int n = 0; n < 2; n++) store(c + r * c_stride + n * W, sums[r][n]);
  }

  template <Kept KEPT>
  INLINE void score(i64 row, i64 key, const bf16x2* panel) {
    multiply_strip<false, KEPT>(row, scores + key, BLOCK, rounded + row * padded, padded, panel, padded / RUN);
  }

  template <Kept KEPT>
  INLINE void mix(i64 row, Span span, const bf16x2* panels, i64 depth) {
    const bf16* weights = reinterpret_cast<bf16*>(scores) + span.from;
    for (i64 d = 0; d < padded; d += RUN)
      multiply_strip<true, KEPT>(row, results + row * padded + d, padded, weights, WEIGHTS_STRIDE,
                                 panels + d * depth / 2, (span.to - span.from) / RUN);
  }

  __attribute__((noinline)) void soften(i64 row, i64 count, Span span) {
    const bool whole = first_key(row + count - 1) <= block && key_end(row) >= block + BLOCK && !op.softcap;
    for (i64 r = 0; r < count; r++) {
      float* score = scores + r * BLOCK;
      if (!whole) confine(row + r, score, span.from, span.to, op.softcap / (op.scale * this->unit));
      if (span.to - span.from == BLOCK) soften_row(row + r, score, 0, BLOCK);  // unrolled
      else soften_row(row + r, score, span.from, span.to);
    }
  }

  INLINE void soften_row(i64 row, float* score, i64 from, i64 to) {
    const float scale = op.scale * this->unit * LOG2_E;
    Vec highest = load(score + from);
    UNROLL for (i64 key = from + W; key < to; key += W) highest = vmax(load(score + key), highest);
    if (any_above(highest * scale, peaks[row] + SLACK)) raise_peak(row, largest(highest) * scale);
    const Vec lowered = splat(-peaks[row]);
    const auto weight = [&](i64 key) LAMBDA { return rough_exp2(madd(load(score + key), splat(scale), lowered)); };
    Vec total = load(totals + row * W);
    UNROLL for (i64 key = from; key < to; key += RUN) {
      const Vec low = weight(key), high = weight(key + W);
      store_words(score + key / 2, rounded_run(low, high));
      total += low + high;
    }
    store(totals + row * W, total);
  }

  bf16* const rounded;
  bf16x2 *const key_panels, *const value_panels;
};
