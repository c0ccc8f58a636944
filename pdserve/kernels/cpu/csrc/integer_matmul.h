// The matmul of INT8, INT4 and FP4 weights with inputs that are rounded to int8.
//
// Each group of 32 inputs of a row (or 16, if the weight's groups need it) has a scale of its own. A group's products
// add up exactly, and the groups are added in rising order in float32. So no bit depends on the other rows.
#pragma once

#include <cfloat>

#include "quantized_panels.h"

// What follows a group's bytes in a rounded row.
struct InputGroupEnd {
  float scale;
  int32_t sum;  // of the bytes, times `Int8Inputs::sum_factor`
};

// Rows that are rounded to int8. Valid until this thread makes the next.
struct Int8Inputs {
  i64 group_size, groups, stride;
  const int8_t* first;

  Int8Inputs(Threads& threads, const float* x, i64 rows, i64 depth, i64 group_size, int sum_factor)
      : group_size(group_size), groups(ceil_div(depth, group_size)), stride(round_up(groups * group_bytes(), 64) | 64) {
    thread_local std::vector<Bits> memory;
    const i64 size = rows * stride / sizeof(Bits);
    if ((i64)memory.size() < size) memory.resize(size);
    int8_t* const rounded = reinterpret_cast<int8_t*>(memory.data());
    first = rounded;
    threads.rows(rows, ceil_div(depth, 2), [&](i64 row) {
      if (group_size == 32) round_row<32>(x + row * depth, depth, rounded + row * stride, sum_factor);
      else round_row<16>(x + row * depth, depth, rounded + row * stride, sum_factor);
    });
  }

  i64 group_bytes() const { return group_size + sizeof(InputGroupEnd); }

 private:
  template <int SIZE>
  static void round_row(const float* x, i64 depth, int8_t* to, int sum_factor) {
    i64 k = 0;
    for (; k + SIZE <= depth; k += SIZE, to += SIZE + sizeof(InputGroupEnd)) round_group<SIZE>(x + k, to, sum_factor);
    if (k == depth) return;
    float padded[SIZE] = {};
    std::copy(x + k, x + depth, padded);
    round_group<SIZE>(padded, to, sum_factor);
  }

  // Magnitudes are compared as integers, by which a NaN is the largest. So it reaches the scale, and every output.
  template <int SIZE>
  static INLINE void round_group(const float* x, int8_t* to, int sum_factor) {
    const auto larger = [](auto a, auto b) LAMBDA { return a > b ? a : b; };
    Ints magnitudes = Ints{} + __builtin_bit_cast(int32_t, 127 * FLT_MIN);
    UNROLL for (int i = 0; i < SIZE; i += W) magnitudes = larger(magnitudes, read<Ints>(x + i) & 0x7fffffff);
    const float scale = __builtin_bit_cast(float, reduce_ints(magnitudes, larger)) / 127, inverse = 1 / scale;

    const Vec rounder = splat(12582912.f);  // adding it leaves the nearest integer in the low bits
    Ints sums = {};
    UNROLL for (int i = 0; i < SIZE; i += W) {
      const Ints rounded = (Ints)((Bits)(load(x + i) * inverse + rounder) << 24) >> 24;
      store_bytes(to + i, rounded);
      sums += rounded;
    }
    const InputGroupEnd end{scale, reduce_ints(sums, [](auto a, auto b) LAMBDA { return a + b; }) * sum_factor};
    memcpy(to + SIZE, &end, sizeof end);
  }
};

class IntegerMatmul {
 public:
  // A tile has an integer and a float sum for each output. Below AVX-512, x86 keeps the latter in memory.
  static constexpr i64 TALLEST_TILE = TILE_ROWS == 8 ? 6 : 4;
  static constexpr i64 FEW_ROWS = 2;
  static i64 rows_in_cache(i64 depth) { return std::clamp<i64>(196608 / depth, 48, 120); }

  // The weights are multiplied with an offset: their zero, and what makes them unsigned. The offset times the sum of
  // a group's inputs is taken off again. If all weights have the same offset, the inputs come with that product.
  IntegerMatmul(Threads& threads, const PackedWeight& weight, const float* x, i64 rows)
      : in(threads, x, rows, weight.depth, weight.input_group_size,
           weight.zeros ? -1 : -(default_zero(weight.value_type) + bias(weight))) {}

  void multiply(const Epilogue& op, i64 row, i64 count, i64 from, i64 to) const {
    with_integer_type(op.value_type, [&](auto V) {
      with_int8_dot(op.has_int8_dot, [&](auto NATIVE) {
        if (count > FEW_ROWS) many_rows<V(), NATIVE()>(op, row, count, from, to);
        else with_constant<FEW_ROWS>(count, [&](auto R) { stream<V(), NATIVE(), R()>(op, row, from, to); });
      });
    });
  }

 private:
  // Without VNNI, x86 adds two products in 16 bits, which only INT4's unsigned values are small enough for.
  static constexpr bool is_unsigned(ValueType type, bool native) {
    return X86_BYTE_PRODUCTS && (native || type == INT4);
  }

  static int bias(const PackedWeight& weight) {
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

  __attribute__((noinline)) void read_scales(const PackedWeight& weight, i64 panel, Scales to, i64 first) const {
    const PackedWeight copy = weight;  // which the stores below cannot change
    const i64 groups = copy.groups(), repeats = uint32_t(copy.group_size) / uint32_t(in.group_size);
    const i64 end = first + in.groups;
    const PanelScales stored(copy, groups, panel);
    for (i64 group = 0, at = first; group < groups; group++) {
      const Vec low = stored.scale(group, 0), high = stored.scale(group, 1);
      for (const i64 stop = std::min(end, at + repeats); at < stop; at++) {
        to.scale[at][0] = low, to.scale[at][1] = high;
        if (copy.zeros)
          UNROLL for (int half = 0; half < 2; half++) to.offset[at][half] = stored.zero(group, half) + bias(copy);
      }
    }
  }

  // Many rows: arithmetic is the limit. The tiles of one panel share out the fetching of the next.
  template <ValueType V, bool NATIVE>
  void many_rows(const Epilogue& op, i64 row, i64 count, i64 from, i64 to) const {
    const Scales scales = allocate_scales(1);
    const i64 length = op.panel_bytes / step_bytes(V), pace = ceil_div(step_bytes(V), ceil_div(count, TALLEST_TILE));
    for (i64 panel = from; panel < to; panel++) {
      read_scales(op, panel, scales, 0);
      each_tile<TALLEST_TILE>(row, count, [&](auto R, i64 first_row, i64 index) LAMBDA {
        tile<V, NATIVE, R(), 1>(op, scales, first_row, panel, 0, op.panel_bytes + index * length * pace, pace);
      });
    }
  }

  // Few rows: memory is the limit. `DenseMatmul::stream` says why some processors read several streams.
  template <ValueType V, bool NATIVE, int R>
  void stream(const Epilogue& op, i64 row, i64 from, i64 to) const {
    constexpr int STREAMS = PAIRED<Bfloat> && !HAS_MATRIX ? 1 : 4 / R;
    constexpr i64 LEAD = STREAMS == 1 ? 6144 : 1024;
    const Scales scales = allocate_scales(STREAMS);
    const i64 apart = (to - from) / STREAMS;
    for (i64 panel = from; panel < from + apart; panel++) {
      for (int p = 0; p < STREAMS; p++) read_scales(op, panel + p * apart, scales, p * in.groups);
      tile<V, NATIVE, R, STREAMS>(op, scales, row, panel, apart, LEAD, step_bytes(V));
    }
    for (i64 panel = from + apart * STREAMS; panel < to; panel++) {
      read_scales(op, panel, scales, 0);
      tile<V, NATIVE, R, 1>(op, scales, row, panel, 0, LEAD, step_bytes(V));
    }
  }

  // R rows by P panels that lie `apart` panels from each other. While it runs, each stream
  // fetches `pace` bytes per step, starting `lead` bytes past the start of its panel.
  template <ValueType V, bool NATIVE, int R, int P>
  __attribute__((noinline)) void tile(const Epilogue& op, Scales scales, i64 row, i64 panel, i64 apart, i64 lead,
                                      i64 pace) const {
    constexpr bool UNSIGNED = is_unsigned(V, NATIVE);
    using Sum = Int8Sum<NATIVE, V != INT8, UNSIGNED>;
    const i64 gap = apart * op.panel_bytes, stride = in.stride, groups = in.groups, group_size = in.group_size;
    const bool has_zeros = V != FP4_E2M1 && op.zeros;
    const char* step = op.panel(panel);
    const char* ahead = step + lead;
    const int8_t* x = in.first + row * stride;

    Vec sums[R][2 * P] = {};
    for (i64 group = 0; group < groups; group++, x += sizeof(InputGroupEnd)) {
      const int8_t* const group_end = x + group_size;
      const auto end_of = [&](int r) LAMBDA { return read<InputGroupEnd>(group_end + r * stride); };
      const auto correction = [&](int r, int n) LAMBDA {
        const Ints sum = Ints{} + end_of(r).sum;
        return __builtin_expect(has_zeros, false) ? sum * scales.offset[n / 2 * groups + group][n % 2] : sum;
      };

      Sum exact[R][2 * P];
      UNROLL for (int r = 0; r < R; r++)
        UNROLL for (int n = 0; n < 2 * P; n++) exact[r][n] = Sum::start(correction(r, n));
      do {
        UNROLL for (int i = 0; i < 4; i++, x += 4, step += step_bytes(V), ahead += pace) {
          UNROLL for (int p = 0; p < P; p++) {
            if (i * step_bytes(V) % 64 == 0) __builtin_prefetch(ahead + p * gap);
            if (step_bytes(V) > 64) __builtin_prefetch(ahead + p * gap + 64);
            const Bytes low = integer_half<V, UNSIGNED>(step + p * gap, 0);
            const Bytes high = integer_half<V, UNSIGNED>(step + p * gap, 1);
            UNROLL for (int r = 0; r < R; r++) {
              const Bytes inputs = (Bytes)(Ints{} + read<int32_t>(x + r * stride));
              exact[r][2 * p].add(low, inputs);
              exact[r][2 * p + 1].add(high, inputs);
            }
          }
        }
      } while (x < group_end);

      UNROLL for (int r = 0; r < R; r++)
        UNROLL for (int n = 0; n < 2 * P; n++) {
          const Vec products = __builtin_convertvector(exact[r][n].total(correction(r, n)), Vec);
          sums[r][n] = madd(products, scales.scale[n / 2 * groups + group][n % 2] * end_of(r).scale, sums[r][n]);
        }
    }
    op.finish_tile(row, panel, apart, sums);
  }

  const Int8Inputs in;
};
