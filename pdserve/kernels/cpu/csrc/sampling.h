// Samples one token for each row. Nothing is sorted: top-k and top-p each become a floor on the weight.
#pragma once

#include <cmath>

#include "threads.h"

struct SamplingParams { double temperature, top_k, top_p, min_p, uniform; };

struct Sample {
  const i64* rows;
  const float* logits;
  const SamplingParams* params;
  const uint32_t* masks;
  int32_t* out;
  i64 vocab;
};

constexpr i64 SAMPLE_RUN = 8 * W;

// A row's weights, and the highest of each run of them. Most runs lie wholly under a floor, and are not read.
struct Weights {
  float *all, *highest;
  i64 runs;

  // The sum of measure(weight) over the weights of one run that reach the floor.
  template <class Measure>
  INLINE Vec run_above(i64 run, float floor, Measure measure) const {
    Vec total{};
    UNROLL for (i64 i = 0; i < SAMPLE_RUN; i += W) {
      const Vec weight = load(all + run * SAMPLE_RUN + i);
      total += weight >= floor ? measure(weight) : Vec{};
    }
    return total;
  }

  template <class Measure>
  float total_above(float floor, Measure measure) const {
    Vec total{};
    for (i64 run = 0; run < runs; run++)
      if (highest[run] >= floor) total += run_above(run, floor, measure);
    return sum(total);
  }

  // The highest floor from `floor` to 1 that keeps `needed`. Positive floats sort as their bits do.
  template <class Measure>
  float raise_floor(float floor, float needed, Measure measure) const {
    uint32_t low = read<uint32_t>(&floor), high = 0x3f800000;
    while (low < high) {
      const uint32_t middle = (low + high + 1) / 2;
      if (total_above(read<float>(&middle), measure) >= needed) low = middle;
      else high = middle - 1;
    }
    return read<float>(&low);
  }
};

inline int32_t sample_token(const float* logits, i64 vocab, const SamplingParams& params, const uint32_t* mask) {
  const i64 padded = round_up(vocab, SAMPLE_RUN), runs = padded / SAMPLE_RUN;
  float* weights = reinterpret_cast<float*>(scratch((padded + runs) * sizeof(float)));
  std::fill(std::copy_n(logits, vocab, weights), weights + padded, -INFINITY);
  Vec highest = splat(-INFINITY);
  Bits broken{}, lane_bits;
  for (int lane = 0; lane < W; lane++) lane_bits[lane] = 1u << lane;
  for (i64 i = 0; i < padded; i += W) {
    Vec logit = load(weights + i);
    if (mask && i < vocab) store(weights + i, logit = (lane_bits & (mask[i / 32] >> i % 32)) != 0 ? logit : splat(-INFINITY));
    highest = vmax(logit, highest);
    broken |= (Bits)(logit != logit);
  }
  const float peak = largest(highest);
  if (!std::isfinite(peak) || std::isnan(sum((Vec)broken))) return -1;
  if (params.temperature == 0) return std::find(weights, weights + vocab, peak) - weights;

  const float scale = std::max(LOG2_E / params.temperature, 1e-30);
  const Weights row{weights, weights + padded, runs};
  for (i64 run = 0; run < runs; run++) {
    float* first = weights + run * SAMPLE_RUN;
    Vec most{};
    UNROLL for (i64 i = 0; i < SAMPLE_RUN; i += W) {
      const Vec weight = exp2((load(first + i) - peak) * scale);
      store(first + i, weight);
      most = vmax(weight, most);
    }
    row.highest[run] = largest(most);
  }
  const auto one = [](Vec) { return splat(1.f); };
  const auto mass = [](Vec weight) { return weight; };
  float floor = 1e-30f;
  if (params.top_k > 0) floor = row.raise_floor(floor, params.top_k, one);
  if (params.top_p < 1) floor = row.raise_floor(floor, params.top_p * row.total_above(floor, mass), mass);
  floor = std::max<float>(floor, params.min_p);

  const auto mass_of = [&](i64 run) { return row.highest[run] >= floor ? sum(row.run_above(run, floor, mass)) : 0.f; };
  double left = 0;
  for (i64 run = 0; run < runs; run++) left += mass_of(run);
  left *= params.uniform;
  i64 first = 0;  // of the last run with any weight, so that rounding cannot walk off the end
  for (i64 run = 0; run < runs; run++) {
    const float weight = mass_of(run);
    if (weight > 0) first = run * SAMPLE_RUN;
    if (left < weight) break;
    left -= weight;
  }
  i64 token = first;
  for (i64 i = first; i < first + SAMPLE_RUN && left >= 0; i++)
    if (weights[i] >= floor) token = i, left -= weights[i];
  return token;
}

EXPORT void pd_sample(Threads& threads, const Sample& op) {
  threads.run(*op.rows, [&](i64 row) {
    const uint32_t* mask = op.masks ? op.masks + row * (round_up(op.vocab, 32) / 32) : nullptr;
    op.out[row] = sample_token(op.logits + row * op.vocab, op.vocab, op.params[row], mask);
  });
}
