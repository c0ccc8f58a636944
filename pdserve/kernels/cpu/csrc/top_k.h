// The highest few of a list of scores.
#pragma once

#include <cmath>
#include <functional>

#include "simd.h"

// Calls take(index) for the `wanted` highest scores, in rising order of index. Of equal scores
// the first wins, and NaN counts as the lowest. `spare` has room for `wanted` floats.
template <class Take>
void best(const float* scores, i64 count, i64 wanted, float* spare, Take take) {
  const auto score = [=](i64 i) { return scores[i] > -INFINITY ? scores[i] : -INFINITY; };
  const std::greater<float> lowest_first;
  for (i64 i = 0; i < wanted; i++) spare[i] = score(i);
  std::make_heap(spare, spare + wanted, lowest_first);
  for (i64 i = wanted; i < count; i++) {
    if (!(scores[i] > spare[0])) continue;
    std::pop_heap(spare, spare + wanted, lowest_first);
    spare[wanted - 1] = scores[i];
    std::push_heap(spare, spare + wanted, lowest_first);
  }
  const float least = spare[0];
  for (i64 i = 0, ties = std::count(spare, spare + wanted, least); i < count; i++)
    if (score(i) > least || (score(i) == least && ties-- > 0)) take(i);
}
