// The matmul with compressed bfloat16 panels. Its bits are those of `DenseMatmul` on the same weight.
#pragma once

#include "compressed_panels.h"
#include "dense_matmul.h"

// Calls body(index, halves) for each step of a compressed panel. It fetches memory `lead` bytes ahead, if any.
template <class Body>
INLINE void each_expanded_step(const PackedWeight& weight, i64 panel, i64 lead, Body body) {
  const auto* const first = reinterpret_cast<const CompressedStep*>(weight.panel(panel));
  const auto* const escapes = reinterpret_cast<const StepBytes*>(weight.escapes);
  const StepBytes table = read<StepBytes>(escapes);
  const i64 length = steps<bf16x2>(weight.depth);
  for (i64 k = 0; k < length; k++) {
    const char* ahead = reinterpret_cast<const char*>(first + k) + lead;
    if (lead) __builtin_prefetch(ahead), __builtin_prefetch(ahead + sizeof *first / 2);
    Bits halves[2];
    first[k].expand(escapes, table, halves);
    body(k, halves);
  }
}

template <class T>  // bf16x2
class CompressedMatmul : public DenseMatmul<T> {
  using Dense = DenseMatmul<T>;
  using Dense::in;

 public:
  using Dense::Dense;

  void multiply(const Epilogue& op, i64 row, i64 count, i64 from, i64 to) const {
    if (count <= Dense::TALLEST_TILE)
      return with_constant<Dense::TALLEST_TILE>(count, [&](auto R) { stream<R()>(op, row, from, to); });

    // The first tile of rows expands each panel into this thread's cache, and the other rows then pass over it.
    constexpr int FIRST = Dense::TALLEST_TILE;
    Bits* const expanded = reinterpret_cast<Bits*>(scratch(steps<T>(op.depth) * 2 * sizeof(Bits)));
    for (i64 panel = from; panel < to; panel++) {
      tile<FIRST, true>(op, row, panel, expanded);
      this->many_rows(op, reinterpret_cast<const T*>(expanded), row + FIRST, count - FIRST, panel);
    }
  }

 private:
  static constexpr i64 LEAD = 6144;  // bytes that are fetched ahead

  template <int R>
  void stream(const Epilogue& op, i64 row, i64 from, i64 to) const {
    for (i64 panel = from; panel < to; panel++) tile<R, false>(op, row, panel, nullptr);
  }

  // R rows by one panel. With KEEP, it also stores the panel at `expanded`.
  template <int R, bool KEEP>
  __attribute__((noinline)) void tile(const Epilogue& op, i64 row, i64 panel, Bits* expanded) const {
    const T* const x = in.first + row * in.stride;
    const i64 stride = in.stride;
    if (R > Dense::FEW_ROWS) op.fetch_outputs(row, R, panel);
    Vec sums[R][2] = {};
    each_expanded_step(op, panel, LEAD, [&](i64 k, const Bits (&halves)[2]) LAMBDA {
      if (KEEP) expanded[2 * k] = halves[0], expanded[2 * k + 1] = halves[1];
      UNROLL for (int r = 0; r < R; r++) {
        const auto inputs = splat(x[r * stride + k]);
        UNROLL for (int half = 0; half < 2; half++) sums[r][half] = madd(inputs, halves[half], sums[r][half]);
      }
    });
    op.finish_tile(row, panel, 0, sums);
  }
};
