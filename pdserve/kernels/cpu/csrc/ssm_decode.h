// A recurrence, a token at a time. Each matrix comes from memory once and goes back once, which is all the cost.
//
// A draft's row reads the matrix that the row before it has just written, and writes to a page of its own.
#pragma once

#include "ssm.h"

class Step {
 public:
  Step(const Recurrence& op, i64 sequence) : op(op), sequence(sequence) {
    const i64 padded = round_up(op.value_dim, W);
    update = reinterpret_cast<float*>(scratch(2 * (padded + op.key_dim) * sizeof(float)));
    result = update + padded, key = result + padded, query = key + op.key_dim;
  }

  void run(i64 from, i64 to) {
    const Sequences& all = op.sequences;
    const i64 tokens = all.rows(sequence), snapshot = all.snapshots[sequence];
    for (i64 head = from; head < to; head++) {
      before = op.matrix(all.states[sequence], head);
      for (i64 token = 0; token < tokens; token++) {
        const i64 row = all.starts[sequence] + token;
        if (tokens > 1 || head == from || head % op.share() == 0) op.fetch(row, head / op.share(), key, query);
        after = op.matrix(all.page_after(sequence, token), head);
        const bool is_last = token + 1 == tokens;
        advance(row, head, op.matrix(all.page_after(sequence, is_last ? 0 : token + 1), head + is_last));
        if (snapshot >= 0 && token + 1 == all.snapshot_rows[sequence])
          std::copy_n(after, op.key_dim * op.value_dim, op.matrix(snapshot, head));
        before = after;
      }
    }
  }

 private:
  static constexpr int ROWS = 4;
  static constexpr i64 LEAD = 1024;  // floats

  // Takes `before` through a row into `after`, which may be the same matrix. `coming` is the next call's `after`.
  void advance(i64 row, i64 head, const float* coming) {
    const i64 dim = op.value_dim, size = op.key_dim * dim;
    const float* value = op.values + op.at(row, head);
    float strength;
    op.gates(row, head, decay, strength);
    std::fill_n(result, round_up(dim, W), 0.f);
    // The delta rule passes twice, and each pass fetches half of the coming matrix.
    if (op.delta()) pass<false>(key, coming, 2);
    for (i64 i = 0; i < dim; i += W) {
      const Vec plain = load(value + i, dim - i);
      store(update + i, strength * (plain - decay * load(result + i)));
      store(result + i, op.delta() ? Vec{} : plain * op.skip[head]);
    }
    op.delta() ? pass<true>(query, coming + size / 2, 2) : pass<true>(query, after + LEAD, 1);
    std::copy_n(result, dim, op.out + op.at(row, head));
  }

  // result += reader @ matrix, after the update if WRITE. Meanwhile it fetches from `ahead` on, `slower` times slower.
  template <bool WRITE>
  void pass(const float* reader, const float* ahead, i64 slower) const {
    i64 first = 0;
    for (; first + ROWS <= op.key_dim; first += ROWS)
      rows<WRITE, ROWS>(reader, first, ahead + first * op.value_dim / slower, ROWS / slower);
    for (; first < op.key_dim; first++) rows<WRITE, 1>(reader, first, ahead, 0);
  }

  template <bool WRITE, int R>
  INLINE void rows(const float* reader, i64 first, const float* ahead, i64 pace) const {
    const i64 dim = op.value_dim;
    const float *const cells = before + first * dim, *const added = update;
    float *const new_cells = after + first * dim, *const sums = result;
    const Vec kept = splat(decay);
    Vec keys[R], readers[R];
    UNROLL for (int r = 0; r < R; r++) keys[r] = splat(key[first + r]), readers[r] = splat(reader[first + r]);
    each_vector(dim, [&](i64 i, i64 count) LAMBDA {
      for (int line = 0; line < R * W; line += 16) __builtin_prefetch(ahead + i * pace + line * pace / R);
      const Vec addition = load(added + i);
      Vec total = load(sums + i);
      UNROLL for (int r = 0; r < R; r++) {
        Vec cell = load(cells + r * dim + i, count);
        if (WRITE) store(new_cells + r * dim + i, cell = madd(keys[r], addition, cell * kept), count);
        total = madd(readers[r], cell, total);
      }
      store(sums + i, total);
    });
  }

  const Recurrence& op;
  const i64 sequence;
  float *update, *result, *key, *query;
  const float* before;  // a head's matrix
  float* after;
  float decay;
};
