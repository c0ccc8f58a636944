// The matmul of INT8, INT4 and FP4 weights with inputs that are rounded to int8.
//
// Each group of 32 inputs of a row (or 16, if the weight's groups need it) has a scale of its own. A group's products
// add up exactly, and the groups are added in rising order in float32. So no bit depends on the other rows.
#pragma once

#include <cfloat>

#include "quantized_panels.h"

template <int SIZE>
struct InputGroup {
  int8_t bytes[SIZE];
  float scale;
  int32_t sum;  // of the bytes, times the `sum_factor` of `Int8Inputs`
};

// Calls body with the size of an input group as a constant.
template <class Body>
INLINE void with_group_size(i64 size, Body body) {
  size == 32 ? body(std::integral_constant<int, 32>{}) : body(std::integral_constant<int, 16>{});
}

// Rows that are rounded to int8. Valid until this thread makes the next.
class Int8Inputs {
 public:
  Int8Inputs(Threads& threads, const float* x, i64 rows, i64 depth, i64 group_size, int sum_factor)
      : group_size(group_size), groups(ceil_div(depth, group_size)) {
    with_group_size(group_size, [&](auto SIZE) {
      thread_local std::vector<InputGroup<SIZE()>> memory;
      if ((i64)memory.size() < rows * groups) memory.resize(rows * groups);
      InputGroup<SIZE()>* const rounded = memory.data();
      first = rounded;
      threads.rows(rows, ceil_div(depth, 2), [&](i64 row) {
        round_row(x + row * depth, depth, rounded + row * groups, sum_factor);
      });
    });
  }

  template <int SIZE>
  const InputGroup<SIZE>* row(i64 index) const { return static_cast<const InputGroup<SIZE>*>(first) + index * groups; }

  const i64 group_size, groups;

 private:
  template <int SIZE>
  static void round_row(const float* x, i64 depth, InputGroup<SIZE>* to, int sum_factor) {
    i64 k = 0;
    for (; k + SIZE <= depth; k += SIZE) round_group(x + k, *to++, sum_factor);
    if (k == depth) return;
    float padded[SIZE] = {};
    std::copy(x + k, x + depth, padded);
    round_group(padded, *to, sum_factor);
  }

  // Magnitudes are compared as integers, by which a NaN is the largest. So it reaches the scale, and every output.
  template <int SIZE>
  static INLINE void round_group(const float* x, InputGroup<SIZE>& to, int sum_factor) {
    const auto larger = [](auto a, auto b) LAMBDA { return a > b ? a : b; };
    Ints magnitudes = (Ints)splat(127 * FLT_MIN);
    UNROLL for (int i = 0; i < SIZE; i += W) magnitudes = larger(magnitudes, read<Ints>(x + i) & 0x7fffffff);
    const int32_t highest = reduce_ints(magnitudes, larger);
    const float scale = read<float>(&highest) / 127, inverse = 1 / scale;

    const Vec rounder = splat(12582912.f);  // adding it leaves the nearest integer in the low bits
    Ints sums = {};
    UNROLL for (int i = 0; i < SIZE; i += W) {
      const Ints rounded = (Ints)((Bits)(load(x + i) * inverse + rounder) << 24) >> 24;
      store_bytes(to.bytes + i, rounded);
      sums += rounded;
    }
    to.scale = scale;
    to.sum = reduce_ints(sums, [](auto a, auto b) LAMBDA { return a + b; }) * sum_factor;
  }

  const void* first;
};

// What the inner loop is compiled for.
template <ValueType V, bool IS_NATIVE, int SIZE>
struct IntegerFormat {
  static constexpr ValueType VALUE = V;
  static constexpr bool NATIVE = IS_NATIVE;
  static constexpr int GROUP_SIZE = SIZE;
};

class IntegerMatmul {
 public:
  // A tile has an integer and a float sum for each output. Below AVX-512, x86 keeps the latter in memory.
  static constexpr i64 TALLEST_TILE = TILE_ROWS == 8 ? 6 : 4;
  static constexpr i64 FEW_ROWS = 2;
  static i64 rows_in_cache(i64 depth) { return std::clamp<i64>(196608 / depth, 48, 120); }

  // A stored value is the weight plus an *offset*: its zero, and what makes it unsigned. So for each group,
  //
  //   sum(weight * input) = sum(stored * input) - offset * sum(input)
  //
  // The last term is the *correction*. Without zeros all offsets are equal, and `InputGroup::sum` is the whole
  // correction. With zeros it is -sum(input), and `tile` multiplies it by each column's offset.
  IntegerMatmul(Threads& threads, const PackedWeight& weight, const float* x, i64 rows)
      : in(threads, x, rows, weight.depth, weight.input_group_size,
           weight.zeros ? -1 : -(default_zero(weight.value_type) + added_to_values(weight))) {}

  void multiply(const Epilogue& op, i64 row, i64 count, i64 from, i64 to) const {
    with_integer_type(op.value_type, [&](auto V) {
      with_int8_dot(op.has_int8_dot, [&](auto NATIVE) {
        with_group_size(in.group_size, [&](auto SIZE) {
          using F = IntegerFormat<decltype(V)::value, decltype(NATIVE)::value, SIZE()>;
          if (count > FEW_ROWS) many_rows<F>(op, row, count, from, to);
          else with_constant<FEW_ROWS>(count, [&](auto R) { stream<F, R()>(op, row, from, to); });
        });
      });
    });
  }

 private:
  // Without VNNI, x86 adds two products in 16 bits, which only INT4's unsigned values are small enough for.
  static constexpr bool is_unsigned(ValueType type, bool native) {
    return X86_BYTE_PRODUCTS && (native || type == INT4);
  }

  // What this processor's products add to each value. It has nothing to do with the layer's bias.
  static int added_to_values(const PackedWeight& weight) {
    bool native = false;
    with_int8_dot(weight.has_int8_dot, [&](auto NATIVE) { native = NATIVE(); });
    return is_unsigned(weight.value_type, native) ? unsigned_bias(weight.value_type) : 0;
  }

  // A panel's scales and offsets for each group of inputs. The offsets are set only if the weight has zeros.
  struct Scales {
    Vec (*scale)[2];
    Ints (*offset)[2];
  };

  // Memory for the `Scales` of `count` panels, one after another.
  Scales allocate_scales(i64 count) const {
    Vec(*memory)[2] = reinterpret_cast<Vec(*)[2]>(scratch(2 * count * in.groups * sizeof(Vec[2])));
    return {memory, reinterpret_cast<Ints(*)[2]>(memory + count * in.groups)};
  }

  // Upcasts a panel's scales into `to` from index `first` on, and repeats each for the input groups that it covers.
  __attribute__((noinline)) void read_scales(const PackedWeight& weight, i64 panel, Scales to, i64 first) const {
    // With few rows, this is a good part of the work. So the commonest type gets a loop that chooses nothing.
    if (weight.group_scales && weight.scale_type == SCALE_FLOAT16) {
      const f16* scales = reinterpret_cast<const f16*>(weight.group_scales) + panel * weight.groups() * 2 * W;
      repeat_groups(weight, to.scale + first, [scales, unit = decoded_unit(weight.value_type)](i64 index) LAMBDA {
        __builtin_prefetch(scales + index * W + PanelScales::LEAD / sizeof(f16));
        return load(scales + index * W) * unit;
      });
    } else {
      const PackedWeight copy = weight;  // which the stores cannot change
      const PanelScales stored(copy, copy.groups(), panel);
      repeat_groups(copy, to.scale + first, [&](i64 index) LAMBDA { return stored.scale(index / 2, index % 2); });
    }
    if (!weight.zeros) return;
    const auto* zeros = weight.zeros + panel * weight.groups() * 2 * W;
    repeat_groups(weight, to.offset + first, [zeros, added = added_to_values(weight)](i64 index) LAMBDA {
      __builtin_prefetch(zeros + index * W + PanelScales::LEAD);
      return (load_bytes(zeros + index * W) + added) & 0xffff;
    });
  }

  // Fills `to` for each input group with read(2 * the weight's group + half).
  template <class T, class Read>
  INLINE void repeat_groups(const PackedWeight& weight, T (*to)[2], Read read) const {
    const i64 count = in.groups, repeats = uint32_t(weight.group_size) / uint32_t(in.group_size);
    if (repeats == 1) {
      const i64 stored = weight.groups();
      for (i64 group = 0; group < stored; group++) to[group][0] = read(2 * group), to[group][1] = read(2 * group + 1);
      return;
    }
    for (i64 group = 0, at = 0, stored = weight.groups(); group < stored; group++) {
      const T low = read(2 * group), high = read(2 * group + 1);
      for (const i64 stop = std::min(count, at + repeats); at < stop; at++) to[at][0] = low, to[at][1] = high;
    }
  }

  // Many rows: arithmetic is the limit. The tiles of one panel share out the fetching of the next.
  template <class F>
  void many_rows(const Epilogue& op, i64 row, i64 count, i64 from, i64 to) const {
    const Scales scales = allocate_scales(1);
    constexpr i64 STEP = step_bytes(F::VALUE);
    const i64 length = op.panel_bytes / STEP, pace = ceil_div(STEP, ceil_div(count, TALLEST_TILE));
    for (i64 panel = from; panel < to; panel++) {
      read_scales(op, panel, scales, 0);
      each_tile<TALLEST_TILE>(row, count, [&](auto R, i64 first_row, i64 index) LAMBDA {
        tile<F, R(), 1>(op, scales, first_row, panel, 0, op.panel_bytes + index * length * pace, pace);
      });
    }
  }

  // Few rows: memory is the limit. `DenseMatmul::stream` says why some processors read several streams.
  template <class F, int R>
  void stream(const Epilogue& op, i64 row, i64 from, i64 to) const {
    constexpr int STREAMS = PAIRED<Bfloat> && !HAS_MATRIX ? 1 : 4 / R;
    constexpr i64 LEAD = STREAMS == 1 ? 6144 : 1024;
    const Scales scales = allocate_scales(STREAMS);
    const i64 apart = (to - from) / STREAMS;
    for (i64 panel = from; panel < from + apart; panel++) {
      for (int p = 0; p < STREAMS; p++) read_scales(op, panel + p * apart, scales, p * in.groups);
      tile<F, R, STREAMS>(op, scales, row, panel, apart, LEAD, step_bytes(F::VALUE));
    }
    for (i64 panel = from + apart * STREAMS; panel < to; panel++) {
      read_scales(op, panel, scales, 0);
      tile<F, R, 1>(op, scales, row, panel, 0, LEAD, step_bytes(F::VALUE));
    }
  }

  // R rows by P panels that lie `apart` panels from each other. While it runs, each stream
  // fetches `pace` bytes per step, starting `lead` bytes past the start of its panel.
  template <class F, int R, int P>
  __attribute__((noinline)) void tile(const Epilogue& op, Scales scales, i64 row, i64 panel, i64 apart, i64 lead,
                                      i64 pace) const {
    constexpr bool UNSIGNED = is_unsigned(F::VALUE, F::NATIVE);
    constexpr int STEP = step_bytes(F::VALUE), STEPS = F::GROUP_SIZE / 4;
    using Sum = Int8Sum<F::NATIVE, F::VALUE != INT8, UNSIGNED>;
    const i64 gap = apart * op.panel_bytes, groups = in.groups;
    const bool has_zeros = F::VALUE != FP4_E2M1 && op.zeros;
    const char* step = op.panel(panel);
    const char* ahead = step + lead;
    const InputGroup<F::GROUP_SIZE>* x = in.row<F::GROUP_SIZE>(row);

    if (R > FEW_ROWS) op.fetch_outputs(row, R, panel);
    Vec sums[R][2 * P] = {};
    for (i64 group = 0; group < groups; group++, x++) {
      const auto correction = [&](int r, int n) LAMBDA {
        const Ints sum = Ints{} + x[r * groups].sum;
        return has_zeros ? times_short(sum, scales.offset[n / 2 * groups + group][n % 2]) : sum;
      };
      Sum exact[R][2 * P];
      UNROLL for (int r = 0; r < R; r++)
        UNROLL for (int n = 0; n < 2 * P; n++) exact[r][n] = Sum::start(correction(r, n));

      UNROLL for (int i = 0; i < STEPS; i++) {
        UNROLL for (int p = 0; p < P; p++) {
          if (i * STEP % 64 == 0) __builtin_prefetch(ahead + p * gap);
          if (STEP > 64) __builtin_prefetch(ahead + p * gap + 64);
          const Bytes low = integer_half<F::VALUE, UNSIGNED>(step + p * gap, 0);
          const Bytes high = integer_half<F::VALUE, UNSIGNED>(step + p * gap, 1);
          UNROLL for (int r = 0; r < R; r++) {
            const Bytes inputs = (Bytes)(Ints{} + read<int32_t>(x[r * groups].bytes + 4 * i));
            exact[r][2 * p].add(low, inputs);
            exact[r][2 * p + 1].add(high, inputs);
          }
        }
        step += STEP, ahead += pace;
        asm("" : "+r"(ahead));  // or GCC keeps a pointer for each step, and runs out of registers
      }

      UNROLL for (int r = 0; r < R; r++)
        UNROLL for (int n = 0; n < 2 * P; n++) {
          const Vec products = __builtin_convertvector(exact[r][n].total(correction(r, n)), Vec);
          const Vec scale = scales.scale[n / 2 * groups + group][n % 2] * x[r * groups].scale;
          sums[r][n] = madd(products, scale, sums[r][n]);
        }
    }
    op.finish_tile(row, panel, apart, sums);
  }

  // The product of two numbers that fit in 16 bits, where the upper half of `offset`'s lane is zero.
  static INLINE Ints times_short(Ints sum, Ints offset) { return dot2((Shorts)sum, (Shorts)offset); }

  const Int8Inputs in;
};
