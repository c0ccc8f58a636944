// The SiLU gate and the grouped RMS norm after a recurrence.
#pragma once

#include "ssm.h"

INLINE Vec silu_gated(Vec x, Vec gate) { return x * gate * sigmoid(gate); }

struct GroupSquares {
  const i64* rows;
  const float* x;
  const float* gate;  // null where the norm comes first
  float* out;
  i64 columns, group, groups;
};

EXPORT void pd_group_squares(Threads& threads, const GroupSquares& op) {
  threads.rows(*op.rows, op.columns, [&](i64 row) {
    Vec total{};
    for (i64 at = row * op.columns, left = op.columns; left > 0; at += W, left -= W) {
      Vec value = load(op.x + at, left);
      if (op.gate) value = silu_gated(value, load(op.gate + at, left));
      total = madd(value, value, total);
    }
    std::fill_n(op.out + row * op.groups, op.groups, 0.f);
    op.out[row * op.groups + op.group] = sum(total);
  });
}

struct GatedNorm {
  const i64* rows;
  const float *x, *gate;
  float* out;
  i64 columns;
  const float* squares;  // null where the columns are whole groups
  i64 group, groups;
  const float* weight;  // null for the gate alone
  i64 width, before_gate;
  double eps;

  void apply(i64 row, i64 column, i64 span) const {
    const float *inputs = x + row * columns + column, *gates = gate + row * columns + column;
    float* to = out + row * columns + column;
    each_vector(span, [=](i64 i, i64 count) LAMBDA {
      store(to + i, silu_gated(load(inputs + i, count), load(gates + i, count)), count);
    });
    if (!weight) return;
    const float total = squares ? squares[row * groups + group] : sum_of_squares(before_gate ? inputs : to, span);
    const float scale = 1 / std::sqrt(total / width + float(eps)), *weights = weight + column;
    each_vector(span, [=](i64 i, i64 count) LAMBDA {
      store(to + i, load(to + i, count) * scale * load(weights + i, count), count);
    });
  }
};

EXPORT void pd_gated_norm(Threads& threads, const GatedNorm& op) {
  threads.rows(*op.rows, op.columns, [&](i64 row) {
    for (i64 column = 0; column < op.columns; column += op.width) op.apply(row, column, std::min(op.width, op.columns));
  });
}
