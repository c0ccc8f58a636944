// The matmul with float32 or 16-bit weights. linear.h says what a matmul class offers.
#pragma once

#include "packed_weight.h"

template <class T>
class DenseMatmul {
 public:
  static constexpr i64 TALLEST_TILE = WEIGHT_TILE_ROWS<T>;
  static constexpr i64 FEW_ROWS = ON_MATRIX<T> ? 2 * STRIP : 2;
  static i64 rows_in_cache(i64 depth) { return block_rows<T>(depth); }

  DenseMatmul(Threads& threads, const PackedWeight& weight, const float* x, i64 rows)
      : in(threads, x, rows, weight.depth) {}

  void multiply(const Epilogue& op, i64 row, i64 count, i64 from, i64 to) const {
    if (count > FEW_ROWS) {
      for (i64 panel = from; panel < to; panel++) many_rows(op, panel_of(op, panel), row, count, panel);
    } else if constexpr (ON_MATRIX<T>) {
      stream_strips(op, row, count, from, to);
    } else {
      with_constant<FEW_ROWS>(count, [&](auto R) { stream<R()>(op, row, from, to); });
    }
  }

 protected:
  // Many rows by one panel, whose values are at `values`: arithmetic is the limit.
  // The tiles share out the fetching of the next panel, as it is stored.
  void many_rows(const Epilogue& op, const T* values, i64 row, i64 count, i64 panel) const {
    if constexpr (ON_MATRIX<T>) {
      many_strips(op, values, row, count, panel);
    } else {
      const i64 length = steps<T>(op.depth), pace = ceil_div(op.panel_bytes, length * ceil_div(count, TALLEST_TILE));
      const i64 to_next = op.panel(panel + 1) - reinterpret_cast<const char*>(values);
      each_tile<TALLEST_TILE>(row, count, [&](auto R, i64 first_row, i64 index) LAMBDA {
        tile<R(), 1>(op, values, first_row, panel, 0, to_next + length * index * pace, pace);
      });
    }
  }

  const Inputs<T> in;

 private:
  static const T* panel_of(const Epilogue& op, i64 panel) { return reinterpret_cast<const T*>(op.panel(panel)); }

  // R rows by P panels that lie `apart` panels from each other. While it runs, each stream
  // fetches `pace` bytes per k, starting `lead` bytes past the start of its panel.
  template <int R, int P>
  __attribute__((noinline)) void tile(const Epilogue& op, const T* values, i64 row, i64 panel, i64 apart, i64 lead,
                                      i64 pace) const {
    const i64 length = steps<T>(op.depth), gap = apart * length * 2 * W;
    if (R > FEW_ROWS) op.fetch_outputs(row, R, panel);
    Vec sums[R][2 * P] = {};
    accumulate(sums, in.first + row * in.stride, in.stride, 0, length, [=](i64 k, int n) LAMBDA {
      const T* stream = values + n / 2 * gap;
      const char* ahead = reinterpret_cast<const char*>(stream) + lead + k * pace;
      if (n % 2 == 0) __builtin_prefetch(ahead);
      else if (W * sizeof(T) >= 64 && R <= 2) __builtin_prefetch(ahead + 64);  // a step of two cache lines
      return load_half(stream + k * 2 * W, n % 2);
    });
    op.finish_tile(row, panel, apart, sums);
  }

  // Few rows: memory is the limit, and a core reads fastest from several distant places at once. Zen 5 is
  // a twelfth faster still on one stream that is fetched far ahead, which a chain of pairs keeps up with.
  template <int R>
  void stream(const Epilogue& op, i64 row, i64 from, i64 to) const {
    constexpr int STREAMS = PAIRED<T> ? 1 : R == 1 ? 4 : 2;
    constexpr i64 LEAD = PAIRED<T> ? 6144 : 1024, PACE = 2 * W * sizeof(T);
    const i64 apart = (to - from) / STREAMS, rest = from + apart * STREAMS;
    for (i64 panel = from; panel < from + apart; panel++)
      tile<R, STREAMS>(op, panel_of(op, panel), row, panel, apart, LEAD, PACE);
    if constexpr (STREAMS > 1)
      with_constant<STREAMS - 1>(to - rest, [&](auto P) {
        tile<R, P()>(op, panel_of(op, rest), row, rest, 1, LEAD, PACE);
      });
  }

  // At most two strips of rows by one panel, on the matrix unit.
  template <Kept KEPT, class Between>
  INLINE void strips(const Epilogue& op, const T* values, i64 row, i64 count, i64 panel, Between between) const {
    const bf16* left = reinterpret_cast<const bf16*>(in.first + row * in.stride);
    Vec sums[2 * STRIP][2];
    with_constant<2>(ceil_div(count, STRIP), [&](auto STRIPS) LAMBDA {
      float* target = reinterpret_cast<float*>(sums);
      ::multiply<STRIPS(), false, KEPT>(target, RUN, left, 2 * in.stride, values, ceil_div(op.depth, RUN), between);
    });
    op.finish(row, count, panel, sums[0], 2);
  }

  // As `stream`. The unit reads in order, so the fetching ahead of it takes four pages at a time.
  void stream_strips(const Epilogue& op, i64 row, i64 count, i64 from, i64 to) const {
    constexpr uint64_t PAGE = 4096, SPAN = 4 * PAGE, STEP = RUN * RUN * sizeof(bf16);
    const ShortStrips short_strips(count);
    const char* const ahead = op.panel(from) + SPAN;
    uint64_t done = 0;
    for (i64 panel = from; panel < to; panel++)
      strips<Kept::BOTH>(op, panel_of(op, panel), row, count, panel, [&](i64) LAMBDA {
        const char* first = ahead + done / SPAN * SPAN + done % SPAN / 4;
        UNROLL for (uint64_t line = 0; line < STEP / 4; line += 64)
          UNROLL for (uint64_t page = 0; page < SPAN; page += PAGE) __builtin_prefetch(first + page + line);
        done += STEP;
      });
  }

  // As `many_rows`. It also fetches the lines that `finish` is about to touch, two rows for each run.
  void many_strips(const Epilogue& op, const T* values, i64 row, i64 count, i64 panel) const {
    const i64 lines = ceil_div(RUN, ceil_div(count, 2 * STRIP)), columns = op.gated() ? W : 2 * W;
    const char* ahead = op.panel(panel + 1);
    for (i64 at = row; at < row + count; at += 2 * STRIP)
      strips<Kept::PANEL>(op, values, at, std::min(2 * STRIP, row + count - at), panel, [&](i64 run) LAMBDA {
        for (i64 line = 0; line < lines; line++, ahead += 64) __builtin_prefetch(ahead, 0, 2);
        if (run >= STRIP) return;
        for (i64 r = at + 2 * run; r < at + 2 * run + 2; r++)
          for (i64 column = panel * columns; column < (panel + 1) * columns; column += W) {
            __builtin_prefetch(op.out + r * op.width + column, 1);
            if (op.residual) __builtin_prefetch(op.residual + r * op.width + column);
          }
      });
  }
};
