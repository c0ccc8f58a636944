// Hyper-connections. ../../hyper.py describes a row's streams and gates.
#pragma once

#include "inverse_rms.h"
#include "threads.h"

struct HyperExpand {
  const i64* rows;
  const float* x;
  float* out;
  i64 streams, hidden;
};

EXPORT void pd_hyper_expand(Threads& threads, const HyperExpand& op) {
  threads.rows(*op.rows, op.streams * op.hidden, [&](i64 row) {
    for (i64 stream = 0; stream < op.streams; stream++)
      std::copy_n(op.x + row * op.hidden, op.hidden, op.out + (row * op.streams + stream) * op.hidden);
  });
}

struct HyperGates {
  const i64* rows;
  const float *x, *weight, *scale, *bias;
  float* out;
  i64 streams, width, gates, iterations;
  double norm_eps, eps;

  static constexpr int ROWS = TILE_ROWS / 2, GATES = 3;  // of a register tile

  // There are too few gates to fill a panel for each thread, so here the lanes lie along the inner dimension.
  template <int R>
  void project(i64 row, i64 first) const {
    const float* lines[GATES];
    for (int g = 0; g < GATES; g++) lines[g] = weight + std::min(first + g, gates - 1) * width;
    const float* from = x + row * width;
    Vec sums[R][GATES] = {};
    const auto add = [&](i64 k, i64 count) LAMBDA {
      Vec weights[GATES];
      UNROLL for (int g = 0; g < GATES; g++) weights[g] = load(lines[g] + k, count);
      UNROLL for (int r = 0; r < R; r++) {
        const Vec inputs = load(from + r * width + k, count);
        UNROLL for (int g = 0; g < GATES; g++) sums[r][g] = madd(inputs, weights[g], sums[r][g]);
      }
    };
    for (i64 k = 0; k + W <= width; k += W) add(k, W);
    if (width % W) add(width - width % W, width % W);
    UNROLL for (int r = 0; r < R; r++)
      UNROLL for (int g = 0; g < GATES; g++)
        if (first + g < gates) out[(row + r) * gates + first + g] = sum(sums[r][g]);
  }

  // Divides each line of the matrix by its sum. Lines are `apart` floats apart, and their numbers `step`.
  void balance(float* comb, i64 apart, i64 step) const {
    for (i64 line = 0; line < streams; line++) {
      float total = 0;
      for (i64 i = 0; i < streams; i++) total += comb[line * apart + i * step];
      const float inverse = 1 / (total + float(eps));
      for (i64 i = 0; i < streams; i++) comb[line * apart + i * step] *= inverse;
    }
  }

  void sinkhorn(float* comb) const {
    for (float* line = comb; line < comb + streams * streams; line += streams) {
      const float peak = *std::max_element(line, line + streams);
      float total = 0;
      for (i64 i = 0; i < streams; i++) {
        line[i] = std::exp(line[i] - peak);
        total += line[i];
      }
      for (i64 i = 0; i < streams; i++) line[i] = line[i] / total + float(eps);
    }
    for (i64 iteration = 0; iteration < iterations; iteration++) {
      if (iteration) balance(comb, streams, 1);
      balance(comb, 1, streams);
    }
  }

  // Turns a row's products into its gates.
  void activate(i64 row) const {
    float* own = out + row * gates;
    const float gain = inverse_rms(x + row * width, width, norm_eps);
    for (i64 g = 0; g < gates; g++) own[g] = own[g] * gain * scale[g] + bias[g];
    for (i64 g = 0; g < streams; g++) own[g] = 1 / (1 + std::exp(-own[g])) + float(eps);
    if (gates == streams) return;
    for (i64 g = streams; g < 2 * streams; g++) own[g] = 2 / (1 + std::exp(-own[g]));
    sinkhorn(own + 2 * streams);
  }
};

EXPORT void pd_hyper_gates(Threads& threads, const HyperGates& op) {
  const i64 rows = *op.rows, parts = ceil_div(op.gates, op.GATES);
  threads.share(ceil_div(rows, op.ROWS) * parts, [&](i64 task) {
    const i64 row = task / parts * op.ROWS, first = task % parts * op.GATES;
    with_constant<HyperGates::ROWS>(std::min<i64>(op.ROWS, rows - row), [&](auto R) { op.project<R()>(row, first); });
  });
  threads.rows(rows, op.width, [&](i64 row) { op.activate(row); });
}

// Both `collapse` and `combine` sum a row's streams, with a gate for each.
struct HyperMix {
  const i64* rows;
  const float *x, *streams, *gates;  // `x` is a block's result
  float* out;
  i64 count, hidden, gates_per_row;

  // `total` plus the streams' vectors at this column, each times the next of the gates, which are `step` apart.
  INLINE Vec mix(Vec total, i64 row, i64 column, const float* gate, i64 step) const {
    const float* from = streams + row * count * hidden + column;
    for (i64 s = 0; s < count; s++)
      total = madd(splat(gate[s * step]), load(from + s * hidden, hidden - column), total);
    return total;
  }
};

EXPORT void pd_hyper_collapse(Threads& threads, const HyperMix& op) {
  threads.rows(*op.rows, op.count * op.hidden, [&](i64 row) {
    const float* pre = op.gates + row * op.gates_per_row;
    for (i64 i = 0; i < op.hidden; i += W)
      store(op.out + row * op.hidden + i, op.mix(Vec{}, row, i, pre, 1), op.hidden - i);
  });
}

EXPORT void pd_hyper_combine(Threads& threads, const HyperMix& op) {
  threads.rows(*op.rows, op.count * op.hidden, [&](i64 row) {
    const float *post = op.gates + row * op.gates_per_row + op.count, *comb = post + op.count;
    for (i64 i = 0; i < op.hidden; i += W) {
      const Vec result = load(op.x + row * op.hidden + i, op.hidden - i);
      for (i64 target = 0; target < op.count; target++) {
        const Vec mixed = op.mix(result * post[target], row, i, comb + target, op.count);
        store(op.out + (row * op.count + target) * op.hidden + i, mixed, op.hidden - i);
      }
    }
  });
}
