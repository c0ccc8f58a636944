// Numbers that do not fit the KV cache's type. ../../overflow.py says what becomes of them, and why.
#pragma once

#include <cfloat>
#include <cmath>

#include "simd.h"

constexpr float FLOAT16_MAX = 65504.f, BFLOAT16_MAX = 0x1.fep127f;

// Whether every number is finite and within the range of `dtype`.
inline bool fits(const float* x, i64 count, Dtype dtype) {
  const float limit = dtype == FLOAT16 ? FLOAT16_MAX : dtype == BFLOAT16 ? BFLOAT16_MAX : FLT_MAX;
  int outside = 0;
  for (i64 i = 0; i < count; i++) outside |= !(std::fabs(x[i]) <= limit);
  return !outside;
}

// Makes a query NaN if it is so large that float16's rounding of small keys would show in its scores.
INLINE void guard_query(float* query, i64 count, Dtype pool) {
  if (pool == FLOAT16 && !fits(query, count, pool)) std::fill_n(query, count, NAN);
}

template <class T>
INLINE void store_row(T* to, const float* from, i64 count) {
  for (i64 i = 0; i < count; i += W) store(to + i, load(from + i, count - i), count - i);
}

// A key against which every score is NaN.
template <class T>
INLINE void store_poisoned_key(T* to, i64 count) {
  std::fill_n(to, count - 1, T{});
  store(to + count - 1, splat(NAN), 1);
}
