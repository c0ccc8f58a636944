// Products in which each run of rows has a weight of its own.
#pragma once

#include "linear.h"

// Packed weights of one shape, end to end.
using Stack = PackedWeight;

// Rows from starts[g] to starts[g + 1] are multiplied by weight g. No other is read.
inline void grouped(Threads& threads, const Stack& stack, const float* x, float* out, const std::vector<i64>& starts) {
  constexpr i64 STREAMS = 4;
  const i64 groups = starts.size() - 1, panels = stack.panels();
  const auto cost = [](i64 rows) { return rows ? std::max<i64>(rows, 4) : 0; };  // fewer rows wait for memory
  i64 total = 0;
  for (i64 g = 0; g < groups; g++) total += cost(starts[g + 1] - starts[g]);

  struct Piece { i64 group, row, rows, from, to; };
  std::vector<Piece> pieces;
  const i64 runs = ceil_div(panels, STREAMS), shares = threads.count() > 1 ? threads.count() * 12 : 1;
  with_matmul(threads, stack, x, starts.back(), [&](const auto& matmul) {
    for (i64 g = 0; g < groups; g++) {
      const i64 count = starts[g + 1] - starts[g];
      const i64 blocks = ceil_div(count, matmul.rows_in_cache(stack.depth));
      for (i64 block = 0; block < blocks; block++) {
        const i64 first = block_start(matmul, count, blocks, block);
        const i64 rows = block_start(matmul, count, blocks, block + 1) - first;
        const i64 parts = std::min(runs, ceil_div(cost(rows) * shares, total));
        for (i64 part = 0; part < parts; part++)
          pieces.push_back({g, starts[g] + first, rows, cut(runs, parts, part) * STREAMS,
                            std::min(panels, cut(runs, parts, part + 1) * STREAMS)});
      }
    }
    threads.run(pieces.size(), [&](i64 task) {
      const Piece& piece = pieces[task];
      matmul.multiply({stack[piece.group], nullptr, out}, piece.row, piece.rows, piece.from, piece.to);
    });
  });
}
