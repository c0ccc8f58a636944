// The short causal convolution before a recurrence, and the tail of inputs that it keeps.
#pragma once

#include "ssm.h"

struct Convolve {
  Sequences sequences;
  const float *x, *weight, *bias;
  float* tails;  // (page, head, side, earlier token, dim)
  float* out;
  i64 heads, sides, dim, taps;

  // A slice is one side of one head, in the order of the columns.
  i64 slices() const { return sides * heads; }
  float* tail(i64 page, i64 slice) const {
    return tails + ((page * heads + slice % heads) * sides + slice / heads) * (taps - 1) * dim;
  }

  // `token` counts from the oldest one in the tail.
  INLINE const float* input(const float* old, const float* fresh, i64 token) const {
    return token < taps - 1 ? old + token * dim : fresh + (token - taps + 1) * slices() * dim;
  }

  void filter(i64 row) const {
    const int32_t* starts = sequences.starts;
    const i64 sequence = std::upper_bound(starts, starts + *sequences.count, row) - starts - 1;
    const i64 token = row - starts[sequence], width = slices() * dim;
    const i64 span = token < taps - 1 ? dim : width;  // a row that needs no tail is all of a piece
    const float** inputs = reinterpret_cast<const float**>(scratch(taps * sizeof(float*)));
    for (i64 column = 0; column < width; column += span) {
      const float* old = tail(sequences.states[sequence], column / dim);
      for (i64 tap = 0; tap < taps; tap++) inputs[tap] = input(old, x + starts[sequence] * width + column, token + tap);
      const float *weights = weight + column, *offsets = bias ? bias + column : nullptr;
      float* to = out + row * width + column;
      each_vector(span, [=, taps = taps](i64 i, i64 count) LAMBDA {
        Vec total = offsets ? load(offsets + i, count) : Vec{};
        for (i64 tap = 0; tap < taps; tap++)
          total = madd(load(inputs[tap] + i, count), load(weights + tap * width + i, count), total);
        store(to + i, total, count);
      });
      // Apart from the taps, so that the long chains of several vectors overlap.
      each_vector(span, [=](i64 i, i64 count) LAMBDA {
        store(to + i, load(to + i, count) * sigmoid(load(to + i, count)), count);
      });
    }
  }

  // Gives `page` the tail as it is after `rows` new tokens.
  void keep(i64 sequence, i64 page, i64 rows) const {
    for (i64 slice = 0; slice < slices(); slice++) {
      const float* old = tail(sequences.states[sequence], slice);
      const float* fresh = x + (sequences.starts[sequence] * slices() + slice) * dim;
      float* to = tail(page, slice);
      for (i64 token = 0; token < taps - 1; token++)
        std::copy_n(input(old, fresh, rows + token), dim, to + token * dim);
    }
  }

  void finish(i64 sequence) const {
    if (sequences.snapshots[sequence] >= 0)
      keep(sequence, sequences.snapshots[sequence], sequences.snapshot_rows[sequence]);
    if (!sequences.has_drafts(sequence)) return keep(sequence, sequences.states[sequence], sequences.rows(sequence));
    // The sequence's own page comes last, since the others read the tail that it holds.
    for (i64 token = sequences.rows(sequence) - 1; token >= 0; token--)
      keep(sequence, sequences.page_after(sequence, token), token + 1);
  }
};

EXPORT void pd_convolve(Threads& threads, const Convolve& op) {
  const i64 rows = op.sequences.rows(), count = *op.sequences.count, width = op.slices() * op.dim;
  if (rows == count) return threads.rows(rows, op.taps * width, [&](i64 row) { op.filter(row), op.finish(row); });
  threads.rows(rows, width / 4 + 1, [&](i64 row) { op.filter(row); });
  threads.rows(count, op.taps * width, [&](i64 sequence) { op.finish(sequence); });
}
