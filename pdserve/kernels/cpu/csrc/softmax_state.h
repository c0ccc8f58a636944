// The running softmax of some query rows, over the keys that they have seen so far.
#pragma once

#include "simd.h"

// It points into memory that someone else owns. Scores count in powers of two.
struct SoftmaxState {
  i64 rows, width;
  float* results;  // for each row, its values times 2^(score - peak)
  float* totals;   // for each row, a vector whose lanes add up to the sum of those weights
  float* peaks;

  // The memory for `height` rows of `width` dimensions, which is a multiple of W.
  static i64 floats(i64 height, i64 width) { return height * (width + W) + round_up(height, W); }

  SoftmaxState() = default;
  SoftmaxState(float* memory, i64 rows, i64 height, i64 width)
      : rows(rows), width(width), results(memory), totals(results + height * width), peaks(totals + height * W) {}

  // No key has been seen.
  void clear() const {
    std::fill_n(results, rows * width, 0.f);
    std::fill_n(totals, rows * W, 0.f);
    std::fill_n(peaks, rows, -1e30f);
  }

  void copy(const SoftmaxState& other) const {
    std::copy_n(other.results, rows * width, results);
    std::copy_n(other.totals, rows * W, totals);
    std::copy_n(other.peaks, rows, peaks);
  }

  // Adds the keys that `other` has seen. A row that has seen none there keeps its bits.
  void merge(const SoftmaxState& other) const {
    const SoftmaxState to = *this, from = other;  // which the stores below cannot change
    for (i64 row = 0; row < to.rows; row++) {
      const float peak = std::max(to.peaks[row], from.peaks[row]);
      const Vec kept = exp2(splat(to.peaks[row] - peak)), added = exp2(splat(from.peaks[row] - peak));
      for (i64 i = row * to.width; i < (row + 1) * to.width; i += W)
        store(to.results + i, madd(load(from.results + i), added, load(to.results + i) * kept));
      store(to.totals + row * W, madd(load(from.totals + row * W), added, load(to.totals + row * W) * kept));
      to.peaks[row] = peak;
    }
  }
};
