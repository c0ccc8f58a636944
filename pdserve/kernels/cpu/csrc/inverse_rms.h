// The factor of an RMS norm without weights, for kernels that fold it into a scale of their own.
#pragma once

#include <cmath>

#include "simd.h"

inline float inverse_rms(const float* x, i64 width, float eps) {
  Vec squares{};
  for (i64 i = 0; i < width; i += W) {
    const Vec part = load(x + i, width - i);
    squares = madd(part, part, squares);
  }
  return 1.f / std::sqrt(sum(squares) / width + eps);
}
