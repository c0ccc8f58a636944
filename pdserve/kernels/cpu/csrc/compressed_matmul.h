// The matmul with compressed bfloat16 panels. Its bits are those of `DenseMatmul` on the same weight.
#pragma once

#include "compressed_panels.h"
#include "dense_matmul.h"

// Calls body(index, p, halves) for each step of P compressed panels that lie `apart` panels from each other.
// It fetches memory `lead` bytes ahead, if any.
template <int P, class Body>
INLINE void each_expanded_step(const PackedWeight& weight, i64 panel, i64 apart, i64 lead, Body body) {
  const auto* const first = reinterpret_cast<const CompressedStep*>(weight.panel(panel));
  const auto* const escapes = reinterpret_cast<const StepBytes*>(weight.escapes);
  const StepBytes table = read<StepBytes>(escapes);
  const i64 length = compressed_steps(weight.depth), gap = apart * length;
  for (i64 k = 0; k < length; k++)
    UNROLL for (int p = 0; p < P; p++) {
      const CompressedStep& step = first[p * gap + k];
      const char* ahead = reinterpret_cast<const char*>(&step) + lead;
      if (lead) __builtin_prefetch(ahead);
      if (lead && sizeof step > 64) __builtin_prefetch(ahead + sizeof step / 2);
      Bits halves[2];
      step.expand(escapes, table, halves);
      body(k, p, halves);
    }
}

// One input of a step in float32, for one half of the panel's columns.
INLINE Vec upcast_step(const Bits (&halves)[2], int input, int half) {
  const Bits words = halves[PAIRED<Bfloat> ? half : input];
  return (Vec)((PAIRED<Bfloat> ? input : half) ? words & 0xffff0000 : words << 16);
}

template <class T>  // Bfloat
class CompressedMatmul : public DenseMatmul<T> {
  using Dense = DenseMatmul<T>;
  using Dense::in;

 public:
  using Dense::Dense;

  void multiply(const Epilogue& op, i64 row, i64 count, i64 from, i64 to) const {
    if (count <= Dense::TALLEST_TILE)
      return with_constant<Dense::TALLEST_TILE>(count, [&](auto R) { stream<R()>(op, row, from, to); });

    // The first tile of rows expands each panel into this thread's cache, and the other rows then pass over it.
    Bits* const expanded = reinterpret_cast<Bits*>(scratch(compressed_steps(op.depth) * 2 * sizeof(Bits)));
    const i64 first = PAIRED<T> ? Dense::TALLEST_TILE : count / ceil_div(count, Dense::TALLEST_TILE);
    for (i64 panel = from; panel < to; panel++) {
      with_constant<Dense::TALLEST_TILE>(first, [&](auto R) { tile<R(), 1, true>(op, row, panel, 0, expanded); });
      this->many_rows(op, reinterpret_cast<const T*>(expanded), row + first, count - first, panel);
    }
  }

 private:
  // `DenseMatmul::stream` says why some processors read several streams.
  template <int R>
  void stream(const Epilogue& op, i64 row, i64 from, i64 to) const {
    constexpr int STREAMS = PAIRED<T> || R > 2 ? 1 : 4 / R;
    const i64 apart = (to - from) / STREAMS;
    for (i64 panel = from; panel < from + apart; panel++) tile<R, STREAMS, false>(op, row, panel, apart, nullptr);
    for (i64 panel = from + apart * STREAMS; panel < to; panel++) tile<R, 1, false>(op, row, panel, 0, nullptr);
  }

  // R rows by P panels that lie `apart` panels from each other. With KEEP, it also stores the panel at `expanded`.
  template <int R, int P, bool KEEP>
  __attribute__((noinline)) void tile(const Epilogue& op, i64 row, i64 panel, i64 apart, Bits* expanded) const {
    constexpr i64 LEAD = P == 1 ? 6144 : 1024;
    const auto* const x = in.first + row * in.stride;
    const i64 stride = in.stride, depth = op.depth;
    if (R > Dense::FEW_ROWS) op.fetch_outputs(row, R, panel);
    Vec sums[R][2 * P] = {};
    each_expanded_step<P>(op, panel, apart, LEAD, [&](i64 k, int p, const Bits (&halves)[2]) LAMBDA {
      if (KEEP) expanded[2 * k] = halves[0], expanded[2 * k + 1] = halves[1];
      const auto add = [&](i64 index, auto low, auto high) LAMBDA {
        UNROLL for (int r = 0; r < R; r++) {
          const auto inputs = splat(x[r * stride + index]);
          sums[r][2 * p] = madd(inputs, low, sums[r][2 * p]);
          sums[r][2 * p + 1] = madd(inputs, high, sums[r][2 * p + 1]);
        }
      };
      if constexpr (PAIRED<T>) {
        add(k, halves[0], halves[1]);
      } else {
        add(2 * k, upcast_step(halves, 0, 0), upcast_step(halves, 0, 1));
        if (__builtin_expect(2 * k + 1 < depth, true))
          add(2 * k + 1, upcast_step(halves, 1, 0), upcast_step(halves, 1, 1));
      }
    });
    op.finish_tile(row, panel, apart, sums);
  }
};
