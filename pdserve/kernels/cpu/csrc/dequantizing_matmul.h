// The matmul that dequantizes weights to T, which is float32 or pairs of bfloat16. It serves FP8, and every quantized
// weight where inputs must not be rounded. Its bits are those of `DenseMatmul<T>` on the dequantized weight.
#pragma once

#include "dense_matmul.h"
#include "quantized_panels.h"

template <class T>
class DequantizingMatmul : public DenseMatmul<T> {
  using Dense = DenseMatmul<T>;
  using Dense::in;

 public:
  using Dense::Dense;

  void multiply(const Epilogue& op, i64 row, i64 count, i64 from, i64 to) const {
    if constexpr (!ON_MATRIX<T>)
      if (count <= 2 && op.value_type == FP8_E4M3 && op.depth % 2 == 0)
        return with_constant<2>(count, [&](auto R) { stream_fp8<R()>(op, row, from, to); });

    // Each panel is dequantized into this thread's cache, and all the rows then pass over it.
    T* const dequantized = reinterpret_cast<T*>(scratch(round_up(op.depth, 32) * 2 * W * sizeof(float)));
    for (i64 panel = from; panel < to; panel++) {
      with_value_type(op.value_type, [&](auto V) { dequantize_panel<V()>(op, panel, dequantized); });
      this->many_rows(op, dequantized, row, count, panel);
    }
  }

 private:
  static constexpr int INPUTS = PAIRED<T> ? 2 : 1;  // in a lane of T
  static constexpr i64 LEAD = 4096;                 // bytes that are fetched ahead

  // One half of a step from `input` on, as a vector of T.
  template <ValueType V>
  static INLINE auto factor(const char* step, int half, int input, const GroupScale& group) {
    const Vec first = dequantize<V>(step, half, input, group);
    if constexpr (PAIRED<T>) return paired(first, dequantize<V>(step, half, input + 1, group));
    else return first;
  }

  template <ValueType V>
  static void dequantize_panel(const PackedWeight& weight, i64 panel, T* to) {
    constexpr int STEP_BYTES = step_bytes(V), STEP_INPUTS = step_inputs(V);
    const i64 depth = INPUTS * steps<T>(weight.depth);
    each_step<V>(weight, panel, depth, [&](i64 k, const char* step, const GroupScale& group) LAMBDA {
      UNROLL for (int line = 0; line < STEP_BYTES; line += 64) __builtin_prefetch(step + LEAD + line);
      UNROLL for (int input = 0; input < STEP_INPUTS; input += INPUTS)
        UNROLL for (int half = 0; half < 2; half++) {
          const auto weights = factor<V>(step, half, input, group);
          memcpy(to + (uint64_t(k + input) / INPUTS * 2 + half) * W, &weights, sizeof weights);
        }
    });
  }

  // Few rows: the weights go from memory to the multiplier without being stored.
  template <int R>
  __attribute__((noinline)) void stream_fp8(const Epilogue& op, i64 row, i64 from, i64 to) const {
    const auto* const x = in.first + row * in.stride;
    const i64 stride = in.stride;
    for (i64 panel = from; panel < to; panel++) {
      Vec sums[R][2] = {};
      each_step<FP8_E4M3>(op, panel, op.depth, [&](i64 k, const char* step, const GroupScale& group) LAMBDA {
        __builtin_prefetch(step + LEAD);
        UNROLL for (int input = 0; input < 2; input += INPUTS)
          UNROLL for (int half = 0; half < 2; half++) {
            const auto weights = factor<FP8_E4M3>(step, half, input, group);
            UNROLL for (int r = 0; r < R; r++)
              sums[r][half] = madd(splat(x[r * stride + uint64_t(k + input) / INPUTS]), weights, sums[r][half]);
          }
      });
      op.finish_tile(row, panel, 0, sums);
    }
  }
};
