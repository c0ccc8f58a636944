// Attention on the matrix unit. Queries, keys, values and their weights are rounded to bfloat16 where they multiply.
//
// A block's keys and values are packed as panels, once for all of a task's rows. Runs of keys start at multiples
// of RUN and a masked key's weight is zero, so here too a query's result is the same alone or among others.
#pragma once

#include "head_task.h"
#include "matrix.h"

class MatrixHeadTask : HeadTask<f16> {
 public:
  MatrixHeadTask(const Attention& op, i64 sequence, i64 head, i64 token, i64 tokens)
      : HeadTask(op, sequence, head, token, tokens, RUN, TALL), rounded(reinterpret_cast<bf16*>(queries)),
        key_panels(reinterpret_cast<bf16x2*>(transposed)), value_panels(reinterpret_cast<bf16x2*>(padded_values)) {}

  void run() {
    for (i64 row = 0; row < rows; row++) {
      const float* query = op.q + offset(row);
      for (i64 i = 0; i < padded; i += RUN) store(rounded + row * padded + i, rounded_run(query + i, dim - i));
    }
    each_block([&] {
      stage();
      for (i64 row = 0; row < rows; row += TALL) rows - row > STRIP ? attend<2>(row) : attend<1>(row);
    });
  }

 private:
  static constexpr i64 TALL = 2 * STRIP;
  static constexpr float SLACK = 8;  // by which a score may pass its row's peak, so that the peak is seldom moved

  void stage() {
    const i64 from = in_block(begin) / RUN * RUN, to = round_up(in_block(end), RUN);
    const i64 dim = this->dim, padded = this->padded, to_value = op.page_size * dim;
    for (i64 key = from; key < to; key += W)
      for (i64 d = 0; d < padded; d += RUN) {
        Bits words[W];
        UNROLL for (int i = 0; i < W; i++) {
          __builtin_prefetch(next_keys[key + i] + d, 0, 2);
          words[i] = rounded_run(keys[key + i] + d, dim - d);
        }
        transpose(words);
        bf16x2* target = key_panels + (key / RUN * padded + d) / 2 * RUN + key % RUN;
        UNROLL for (int i = 0; i < W; i++) store(target + i * RUN, words[i]);
        target = value_panels + (d / RUN * BLOCK + key) / 2 * RUN;
        UNROLL for (int i = 0; i < W; i += 2, target += RUN) {
          const f16 *even = keys[key + i] + to_value + d, *odd = keys[key + i + 1] + to_value + d;
          __builtin_prefetch(next_keys[key + i] + to_value + d, 0, 2);
          __builtin_prefetch(next_keys[key + i + 1] + to_value + d, 0, 2);
          store(target, paired(load(even, dim - d), load(odd, dim - d)));
          store(target + W, dim - d > W ? paired(load(even + W, dim - d - W), load(odd + W, dim - d - W)) : Bits{});
        }
      }
  }

  template <int STRIPS>
  void attend(i64 row) {
    const i64 count = std::min(TALL, rows - row);
    const i64 first = in_block(first_key(row)), last = in_block(key_end(row + count - 1));
    if (first >= last) return;
    const i64 from = first / RUN * RUN, to = round_up(last, RUN);
    const auto nothing = [](i64) {};
    for (i64 key = from; key < to; key += RUN)
      multiply<STRIPS, false>(scores + key, BLOCK, rounded + row * padded, padded, key_panels + key * padded / 2,
                              padded / RUN, nothing);
    const bool whole = first_key(row + count - 1) <= block && key_end(row) >= block + BLOCK && !op.softcap;
    for (i64 r = 0; r < count; r++) {
      float* score = scores + r * BLOCK;
      if (!whole) confine(row + r, score, from, to, op.softcap / op.scale);
      if (to - from == BLOCK) soften(row + r, score, weights + r * BLOCK, 0, BLOCK);  // unrolled
      else soften(row + r, score, weights + r * BLOCK, from, to);
    }
    for (i64 d = 0; d < padded; d += RUN)
      multiply<STRIPS, true>(results + row * padded + d, padded, weights + from, BLOCK,
                             value_panels + (d * BLOCK + from * RUN) / 2, (to - from) / RUN, nothing);
  }

  INLINE void soften(i64 row, const float* score, bf16* weight, i64 from, i64 to) {
    const float scale = op.scale * LOG2_E;
    Vec highest = load(score + from);
    UNROLL for (i64 key = from + W; key < to; key += W) highest = vmax(load(score + key), highest);
    if (any_above(highest * scale, peaks[row] + SLACK)) raise_peak(row, largest(highest) * scale);
    const Vec lowered = splat(-peaks[row]);
    const auto share = [&](i64 key) LAMBDA { return rough_exp2(madd(load(score + key), splat(scale), lowered)); };
    Vec total = load(totals + row * W);
    UNROLL for (i64 key = from; key < to; key += RUN) {
      const Vec low = share(key), high = share(key + W);
      store(weight + key, rounded_run(low, high));
      total += low + high;
    }
    store(totals + row * W, total);
  }

  bf16* const rounded;
  bf16x2 *const key_panels, *const value_panels;
  alignas(64) bf16 weights[TALL * BLOCK];
};
