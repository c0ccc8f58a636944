// The register tile under every product: weights, attention scores and attention values.
//
// Each output is one chain of multiply-adds in rising k, held in one lane. Its value therefore
// does not depend on the tile's shape, on the other rows, or on which thread computes it.
#pragma once

#include "simd.h"

// sums[r][n] += a[r * stride + k] * b(k, n) for k in [from, to).
template <int R, int N, class A, class B>
INLINE void accumulate(Vec (&sums)[R][N], const A* a, i64 stride, i64 from, i64 to, B b) {
  using Factor = decltype(splat(*a));
  _Pragma("GCC unroll 2") for (i64 k = from; k < to; k++) {
    // Keep the shorter side in registers and stream the longer one past it.
    if constexpr (N > R) {
      Factor left[R];
      UNROLL for (int r = 0; r < R; r++) left[r] = splat(a[r * stride + k]);
      UNROLL for (int n = 0; n < N; n++) {
        const Factor right = b(k, n);
        UNROLL for (int r = 0; r < R; r++) sums[r][n] = madd(left[r], right, sums[r][n]);
      }
    } else {
      Factor right[N];
      UNROLL for (int n = 0; n < N; n++) right[n] = b(k, n);
      UNROLL for (int r = 0; r < R; r++) {
        const Factor left = splat(a[r * stride + k]);
        UNROLL for (int n = 0; n < N; n++) sums[r][n] = madd(left, right[n], sums[r][n]);
      }
    }
  }
}

// Calls body with `value`, which is from 1 to MAX, as a compile-time constant.
template <int MAX, class Body>
INLINE void with_constant(i64 value, Body body) {
  if (value == MAX) return body(std::integral_constant<int, MAX>{});
  if constexpr (MAX > 1) with_constant<MAX - 1>(value, body);
}

// The start of part `index` when `total` is cut into `parts` that differ by at most one.
INLINE i64 cut(i64 total, i64 parts, i64 index) { return total * index / parts; }
