// Numbers that do not fit the KV cache's type. ../../overflow.py says what becomes of them, and why.
#pragma once

#include <cfloat>
#include <cmath>

#include "simd.h"

constexpr float LARGEST_FINITE[] = {FLT_MAX, 65504.f, 0x1.fep127f, 448.f};  // of each Dtype

// Whether it has less range than float32.
constexpr bool is_narrow(Dtype dtype) { return dtype == FLOAT16 || dtype == FLOAT8; }

// Whether every number is finite and within the range of `dtype`.
inline bool fits(const float* x, i64 count, Dtype dtype) {
  const float limit = LARGEST_FINITE[dtype];
  int outside = 0;
  for (i64 i = 0; i < count; i++) outside |= !(std::fabs(x[i]) <= limit);
  return !outside;
}

// Makes a query NaN if it is so large that float16's rounding of small keys would show in its scores.
INLINE void guard_query(float* query, i64 count, Dtype pool) {
  if (is_narrow(pool) && !fits(query, count, FLOAT16)) std::fill_n(query, count, NAN);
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
