// Products in which each run of rows has a weight of its own.
#pragma once

#include "linear.h"

// Packed weights of one shape, end to end.
struct Stack {
  const void* weight;
  const float *bias, *scale;
  i64 depth, width;
  Dtype dtype;
  Activation activation;
  double limit, alpha;

  template <class T>
  Linear product(i64 index, float* out) const {
    Linear op{nullptr, nullptr, weight, bias, nullptr, out, depth, width, dtype, activation, scale, limit, alpha};
    const i64 columns = op.panels() * 2 * W;
    op.weight = static_cast<const T*>(weight) + index * columns * steps<T>(depth);
    if (bias) op.bias += index * columns;
    if (scale) op.scale += index * width * (1 + op.gated());
    return op;
  }
};

// Rows from starts[g] to starts[g + 1] are multiplied by weight g. No other is read.
template <class T>
void grouped(Threads& threads, const Stack& stack, const float* x, float* out, const std::vector<i64>& starts) {
  constexpr i64 TALL = WEIGHT_TILE_ROWS<T>, STREAMS = 4;
  const i64 groups = starts.size() - 1, panels = stack.product<T>(0, out).panels();
  const Inputs<T> in(threads, x, starts.back(), stack.depth);
  const auto cost = [](i64 rows) { return rows ? std::max<i64>(rows, 4) : 0; };  // fewer rows wait for memory
  i64 total = 0;
  for (i64 g = 0; g < groups; g++) total += cost(starts[g + 1] - starts[g]);

  struct Piece { i64 group, row, rows, from, to; };
  std::vector<Piece> pieces;
  const i64 runs = ceil_div(panels, STREAMS), shares = threads.count() > 1 ? threads.count() * 12 : 1;
  for (i64 g = 0; g < groups; g++) {
    const i64 count = starts[g + 1] - starts[g];
    const i64 blocks = ceil_div(count, block_rows<T>(stack.depth));
    const auto edge = [&](i64 block) { return std::min(count, cut(ceil_div(count, TALL), blocks, block) * TALL); };
    for (i64 block = 0; block < blocks; block++) {
      const i64 rows = edge(block + 1) - edge(block), parts = std::min(runs, ceil_div(cost(rows) * shares, total));
      for (i64 part = 0; part < parts; part++)
        pieces.push_back({g, starts[g] + edge(block), rows, cut(runs, parts, part) * STREAMS,
                          std::min(panels, cut(runs, parts, part + 1) * STREAMS)});
    }
  }
  threads.run(pieces.size(), [&](i64 task) {
    const Piece& piece = pieces[task];
    stack.product<T>(piece.group, out).piece(in, piece.row, piece.rows, piece.from, piece.to);
  });
}

inline void grouped(Threads& threads, const Stack& stack, const float* x, float* out, const std::vector<i64>& starts) {
  with_weight_type(stack.dtype, [&](auto type) { grouped<decltype(type)>(threads, stack, x, out, starts); });
}
