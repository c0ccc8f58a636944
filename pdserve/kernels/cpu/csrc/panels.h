// How weights are packed, and the layout of the rows that they multiply.
//
// A panel is 2W output columns stored k by k. In bfloat16, columns j and j + W share a 32-bit
// word, so a shift and a mask upcast them. A gated panel holds W gate and W up columns.
// With PAIRS, a word holds one column at k and k + 1 instead, and inputs are rounded to match.
// With MATRIX too, zeros pad the depth to whole runs.
#pragma once

#include "amx.h"
#include "threads.h"

template <class T>
constexpr bool PAIRED = std::is_same_v<T, bf16x2>;

template <class T>
constexpr bool ON_MATRIX = PAIRED<T> && HAS_MATRIX;

#if defined(PAIRS)
using Bfloat = bf16x2;
#else
using Bfloat = bf16;
#endif

// Steps along a panel.
template <class T>
constexpr i64 steps(i64 depth) {
  return PAIRED<T> ? round_up(depth, HAS_MATRIX ? RUN : 2) / 2 : depth;
}

template <class T>
INLINE auto load_half(const T* pair, int half) {
  if constexpr (PAIRED<T>) {
    return read<Bits>(pair + half * W);
  } else if constexpr (std::is_same_v<T, bf16>) {
    const Bits words = read<Bits>(pair);
    return (Vec)(half ? words & 0xffff0000 : words << 16);
  } else {
    return load(pair + half * W);
  }
}

template <class Body>
void with_weight_type(Dtype dtype, Body body) {
  dtype == BFLOAT16 ? body(Bfloat{}) : dtype == FLOAT16 ? body(f16{}) : body(float{});
}

// Upcasting bfloat16 takes a register for its mask.
template <class T>
constexpr int WEIGHT_TILE_ROWS = ON_MATRIX<T> ? 2 * STRIP : TILE_ROWS == 6 && std::is_same_v<T, bf16> ? 5 : TILE_ROWS;

// So many rows of activations stay in the second-level cache while the panels pass.
template <class T>
i64 block_rows(i64 depth) {
  return ON_MATRIX<T> ? std::clamp<i64>(393216 / depth, 64, 256) : std::clamp<i64>(65536 / depth, 40, 120);
}

// Rows in the layout that weights of type T multiply. Valid until this thread makes the next.
template <class T>
struct Inputs {
  const std::conditional_t<PAIRED<T>, T, float>* first;
  i64 stride;

  Inputs(Threads& threads, const float* x, i64 rows, i64 depth) {
    if constexpr (PAIRED<T>) {
      thread_local std::vector<Bits> memory;
      // An odd number of cache lines, so that a tile's rows do not evict each other.
      const i64 padded = round_up(depth, 32) | 32;
      const i64 size = (rows + STRIP) * padded / (2 * W);  // the matrix unit reads whole strips
      if ((i64)memory.size() < size) memory.resize(size);
      bf16* rounded = reinterpret_cast<bf16*>(memory.data());
      threads.rows(rows, ceil_div(depth, 4), [=](i64 row) {
        for (i64 k = 0; k < depth; k += 2 * W)
          store_words(rounded + row * padded + k, rounded_run(x + row * depth + k, depth - k));
      });
      first = reinterpret_cast<const T*>(rounded), stride = padded / 2;
    } else {
      first = x, stride = depth;
    }
  }
};
