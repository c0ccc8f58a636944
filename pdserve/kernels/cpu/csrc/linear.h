// Products with packed weights, and row look-ups in the same weights.
#pragma once

#include <cmath>

#include "panels.h"
#include "tile.h"

enum Activation : i64 { NONE, GELU_TANH, RELU2, SOFTCAP, SWIGLU, GEGLU_TANH, CLAMPED_SWIGLU };

INLINE Vec gelu_tanh(Vec x) { return x * sigmoid(x * madd(x * x, splat(0.0713548163f), splat(1.5957691216f))); }

struct Linear {
  const i64* rows;
  const float* x;
  const void* weight;
  const float* bias;  // in panel order, or null
  const float* residual;
  float* out;
  i64 depth, width;
  Dtype dtype;
  Activation activation;
  const float* scale;  // in the order of the weight's rows, or null
  double limit, alpha;

  bool gated() const { return activation >= SWIGLU; }
  i64 panels() const { return ceil_div(width, gated() ? W : 2 * W); }

  INLINE Vec activate(Vec x) const {
    if (activation == NONE) return x;
    if (activation == RELU2) return x * vmax(Vec{}, x);
    return activation == GELU_TANH ? gelu_tanh(x) : softcap(x, limit);
  }

  INLINE Vec activate(Vec gate, Vec up) const {
    if (activation == SWIGLU) return gate * sigmoid(gate) * up;
    if (activation == GEGLU_TANH) return gelu_tanh(gate) * up;
    gate = vmin(splat(limit), gate);
    return gate * sigmoid(gate * float(alpha)) * (vmin(splat(limit), vmax(splat(-limit), up)) + 1.f);
  }

  INLINE void emit(i64 row, i64 column, Vec value) const {
    if (column >= width) return;
    if (residual) value += load(residual + row * width + column, width - column);
    store(out + row * width + column, value, width - column);
  }

  // R rows by P panels that lie `apart` panels from each other. While it runs, each stream
  // fetches `pace` bytes per k, starting `lead` bytes past the start of its panel.
  template <class T, int R, int P>
  __attribute__((noinline)) void tile(Inputs<T> in, i64 row, i64 panel, i64 apart, i64 lead, i64 pace) const {
    const i64 length = steps<T>(depth), gap = apart * length * 2 * W;
    const T* first = static_cast<const T*>(weight) + panel * length * 2 * W;
    Vec sums[R][2 * P] = {};
    accumulate(sums, in.first + row * in.stride, in.stride, 0, length, [=](i64 k, int n) LAMBDA {
      const T* stream = first + n / 2 * gap;
      const char* ahead = reinterpret_cast<const char*>(stream) + lead + k * pace;
      if (n % 2 == 0) __builtin_prefetch(ahead);
      else if (W * sizeof(T) >= 64 && R <= 2) __builtin_prefetch(ahead + 64);  // a step of two cache lines
      return load_half(stream + k * 2 * W, n % 2);
    });
    Vec done[R][2 * P];  // a copy, so that the loops below cannot push `sums` out of registers
    UNROLL for (int r = 0; r < R; r++)
      UNROLL for (int n = 0; n < 2 * P; n++) done[r][n] = sums[r][n];
    for (int p = 0; p < P; p++) finish(row, R, panel + p * apart, &done[0][2 * p], 2 * P);
  }

  __attribute__((noinline)) void finish(i64 row, int count, i64 panel, const Vec* sums, int stride) const {
    const i64 column = panel * (gated() ? W : 2 * W), left = width - column;
    Vec low_scale = splat(1), high_scale = splat(1);
    if (scale) {
      low_scale = load(scale + column, left);
      if (gated()) high_scale = load(scale + width + column, left);
      else if (left > W) high_scale = load(scale + column + W, left - W);
    }
    for (int r = 0; r < count; r++) {
      Vec low = sums[r * stride] * low_scale, high = sums[r * stride + 1] * high_scale;
      if (bias) low += load(bias + panel * 2 * W), high += load(bias + panel * 2 * W + W);
      if (gated()) {
        emit(row + r, column, activate(low, high));
      } else {
        emit(row + r, column, activate(low));
        emit(row + r, column + W, activate(high));
      }
    }
  }

  // Few rows: memory is the limit, and a core reads fastest from several distant places at once. Zen 5 is
  // a twelfth faster still on one stream that is fetched far ahead, which a chain of pairs keeps up with.
  template <class T, int R>
  void stream(Inputs<T> in, i64 row, i64 from, i64 to) const {
    constexpr int STREAMS = PAIRED<T> ? 1 : R == 1 ? 4 : 2;
    constexpr i64 LEAD = PAIRED<T> ? 6144 : 1024, PACE = 2 * W * sizeof(T);
    const i64 apart = (to - from) / STREAMS, rest = from + apart * STREAMS;
    for (i64 panel = from; panel < from + apart; panel++) tile<T, R, STREAMS>(in, row, panel, apart, LEAD, PACE);
    if constexpr (STREAMS > 1)
      with_constant<STREAMS - 1>(to - rest, [&](auto P) { tile<T, R, P()>(in, row, rest, 1, LEAD, PACE); });
  }

  // Many rows: arithmetic is the limit. The tiles of one panel fetch the next between them.
  template <class T>
  void block(Inputs<T> in, i64 row, i64 count, i64 from, i64 to) const {
    constexpr int MOST = WEIGHT_TILE_ROWS<T>;
    const i64 tiles = ceil_div(count, MOST), step = 2 * W * sizeof(T), pace = ceil_div(step, tiles);
    const i64 least = count / tiles, taller = count % tiles;
    for (i64 panel = from; panel < to; panel++)
      for (i64 t = 0, at = row; t < tiles; at += least + (t < taller), t++)
        with_constant<MOST>(least + (t < taller), [&](auto R) {
          tile<T, R(), 1>(in, at, panel, 0, steps<T>(depth) * (step + t * pace), pace);
        });
  }

  // At most two strips of rows by one panel, on the matrix unit.
  template <Kept KEPT, class Between>
  INLINE void strips(Inputs<bf16x2> in, i64 row, i64 count, i64 panel, Between between) const {
    const bf16* left = reinterpret_cast<const bf16*>(in.first + row * in.stride);
    const bf16x2* right = static_cast<const bf16x2*>(weight) + panel * steps<bf16x2>(depth) * RUN;
    Vec sums[2 * STRIP][2];
    with_constant<2>(ceil_div(count, STRIP), [&](auto STRIPS) LAMBDA {
      float* target = reinterpret_cast<float*>(sums);
      multiply<STRIPS(), false, KEPT>(target, RUN, left, 2 * in.stride, right, ceil_div(depth, RUN), between);
    });
    finish(row, count, panel, sums[0], 2);
  }

  const char* panel_bytes(i64 panel) const {
    return static_cast<const char*>(weight) + panel * steps<bf16x2>(depth) * RUN * sizeof(bf16x2);
  }

  // As `stream`. The unit reads in order, so the fetching ahead of it takes four pages at a time.
  void stream_strips(Inputs<bf16x2> in, i64 row, i64 count, i64 from, i64 to) const {
    constexpr uint64_t PAGE = 4096, SPAN = 4 * PAGE, STEP = RUN * RUN * sizeof(bf16);
    const ShortStrips short_strips(count);
    const char* const ahead = panel_bytes(from) + SPAN;
    uint64_t done = 0;
    for (i64 panel = from; panel < to; panel++)
      strips<Kept::BOTH>(in, row, count, panel, [&](i64) LAMBDA {
        const char* first = ahead + done / SPAN * SPAN + done % SPAN / 4;
        UNROLL for (uint64_t line = 0; line < STEP / 4; line += 64)
          UNROLL for (uint64_t page = 0; page < SPAN; page += PAGE) __builtin_prefetch(first + page + line);
        done += STEP;
      });
  }

  // As `block`. It also fetches the lines that `finish` is about to touch, two rows for each run.
  void block_strips(Inputs<bf16x2> in, i64 row, i64 count, i64 from, i64 to) const {
    const i64 lines = ceil_div(RUN, ceil_div(count, 2 * STRIP)), columns = gated() ? W : 2 * W;
    for (i64 panel = from; panel < to; panel++) {
      const char* ahead = panel_bytes(panel + 1);
      for (i64 at = row; at < row + count; at += 2 * STRIP)
        strips<Kept::PANEL>(in, at, std::min(2 * STRIP, row + count - at), panel, [&](i64 run) LAMBDA {
          for (i64 line = 0; line < lines; line++, ahead += 64) __builtin_prefetch(ahead, 0, 2);
          if (run >= STRIP) return;
          for (i64 r = at + 2 * run; r < at + 2 * run + 2; r++)
            for (i64 column = panel * columns; column < (panel + 1) * columns; column += W) {
              __builtin_prefetch(out + r * width + column, 1);
              if (residual) __builtin_prefetch(residual + r * width + column);
            }
        });
    }
  }

  // Rows from `row` on, by the panels from `from` to `to`.
  template <class T>
  void piece(Inputs<T> in, i64 row, i64 count, i64 from, i64 to) const {
    if constexpr (ON_MATRIX<T>)
      count > 2 * STRIP ? block_strips(in, row, count, from, to) : stream_strips(in, row, count, from, to);
    else if (count > 2) block<T>(in, row, count, from, to);
    else with_constant<2>(count, [&](auto R) { stream<T, R()>(in, row, from, to); });
  }

  template <class T>
  void run(Threads& threads) const {
    const i64 count = *rows, all = panels();
    const Inputs<T> in(threads, x, count, depth);
    if (count <= (ON_MATRIX<T> ? 2 * STRIP : 2)) {
      const i64 parts = std::min(all, threads.count() * ceil_div(all * depth, threads.count() << 17));
      return threads.share(count ? parts : 0, [&](i64 part) {
        piece<T>(in, 0, count, cut(all, parts, part), cut(all, parts, part + 1));
      });
    }
    const i64 blocks = ceil_div(count, block_rows<T>(depth));
    const i64 share = threads.count() * (blocks > 1 ? 32 : count > 24 ? 6 : 2);
    const i64 parts = std::min(all, ceil_div(share, blocks));
    const auto edge = [&](i64 index) {  // blocks are whole tiles
      return std::min(count, cut(ceil_div(count, WEIGHT_TILE_ROWS<T>), blocks, index) * WEIGHT_TILE_ROWS<T>);
    };
    threads.share(blocks * parts, [&](i64 task) {
      const i64 row = edge(task / parts), end = edge(task / parts + 1);
      piece<T>(in, row, end - row, cut(all, parts, task % parts), cut(all, parts, task % parts + 1));
    });
  }
};

EXPORT void pd_linear(Threads& threads, const Linear& op) {
  with_weight_type(op.dtype, [&](auto type) { op.run<decltype(type)>(threads); });
}

struct Embed {
  const i64* rows;
  const int32_t* ids;
  const void* weight;
  const float* residual;
  float* out;
  i64 depth, width, first;
  Dtype dtype;
  double scale;
};

EXPORT void pd_embed(Threads& threads, const Embed& op) {
  with_weight_type(op.dtype, [&](auto type) {
    using T = decltype(type);
    threads.rows(*op.rows, op.depth * 8, [&](i64 row) {
      const i64 id = op.ids[row] - op.first;
      float* out = op.out + row * op.depth;
      if (op.residual) std::copy_n(op.residual + row * op.depth, op.depth, out);
      else std::fill_n(out, op.depth, 0.f);
      if (id < 0 || id >= op.width) return;
      const T* panel = static_cast<const T*>(op.weight) + id / (2 * W) * steps<T>(op.depth) * 2 * W;
      const auto element = [&](i64 k) {
        if constexpr (PAIRED<T>) return (Vec)(load_half(panel + k / 2 * 2 * W, id / W % 2) >> k % 2 * 16 << 16);
        else return load_half(panel + k * 2 * W, id / W % 2);
      };
      for (i64 k = 0; k < op.depth; k++) out[k] += element(k)[id % W] * float(op.scale);
    });
  });
}
