// The online softmax of queries that share their keys, whose first `rank` dimensions are the values too.
#pragma once

#include "mla_cache.h"

// Queries lie across the lanes of panels that are N vectors wide. Scores count in powers of two.
// It lives in the thread's scratch memory.
template <int N>
class LaneSoftmax {
 public:
  static constexpr int LANE_COUNT = N * W;

  // A query sees the keys before its `ends`. Its `queries` and `means` have LANE_COUNT floats between dimensions.
  struct Panel { float *ends, *peaks, *totals, *queries, *means; };

  float* block;                   // the keys to add, `stride` floats apart
  float* spare;                   // `dim` floats for the caller
  const char* coming[KEY_BLOCK];  // where the next block's keys are, to be fetched meanwhile

  // Every panel starts as zeros.
  LaneSoftmax(i64 queries, i64 dim, i64 rank, i64 key_bytes)
      : dim(dim), rank(rank), stride(key_stride(dim)), key_bytes(key_bytes), panels(ceil_div(queries, LANE_COUNT)),
        panel_floats((dim + round_up(rank, R) + 3) * LANE_COUNT) {
    const i64 floats = KEY_BLOCK * (stride + LANE_COUNT) + panels * panel_floats + dim;
    block = reinterpret_cast<float*>(scratch(floats * sizeof(float)));
    scores = block + KEY_BLOCK * stride;
    memory = scores + KEY_BLOCK * LANE_COUNT;
    spare = memory + panels * panel_floats;
    std::fill_n(memory, panels * panel_floats, 0.f);
  }

  // A panel whose first lane is this query's.
  Panel lane(i64 query) const {
    float* from = memory + query / LANE_COUNT * panel_floats + query % LANE_COUNT;
    return {from, from + LANE_COUNT, from + 2 * LANE_COUNT, from + 3 * LANE_COUNT, from + (3 + dim) * LANE_COUNT};
  }

  // Adds `block`, whose first key has the index `start`.
  void add(i64 start) {
    for (i64 p = 0; p < panels; p++) {
      const Panel panel = lane(p * LANE_COUNT);
      const i64 count = std::min(KEY_BLOCK, i64(*std::max_element(panel.ends, panel.ends + LANE_COUNT)) - start);
      if (count <= 0) continue;
      for (i64 key = 0; key < count; key += R) score(panel.queries, key);
      soften(panel, start, count);
      for (i64 d = 0; d < rank; d += R) mix(panel.means, d, count);
    }
  }

  // A query's weighted mean of the values.
  void finish(i64 query, float* mean) const {
    const Panel own = lane(query);
    const float inverse = 1.f / *own.totals;
    for (i64 d = 0; d < rank; d++) mean[d] = own.means[d * LANE_COUNT] * inverse;
  }

 private:
  static constexpr int R = LANE_TILE<N>;

  __attribute__((noinline)) void score(const float* queries, i64 key) {
    Vec sums[R][N] = {};
    score_tile<N>(sums, block + key * stride, stride, queries, dim);
    float* target = scores + key * LANE_COUNT;
    UNROLL for (int r = 0; r < R; r++)
      UNROLL for (int n = 0; n < N; n++) store(target + (r * N + n) * W, sums[r][n]);
  }

  // Turns scores into weights. A masked key gets exactly 0, and changes no bit of a lane.
  void soften(const Panel& panel, i64 start, i64 count) {
    for (int n = 0; n < N; n++) {
      float* score = scores + n * W;
      const Vec ends = load(panel.ends + n * W) - float(start), before = load(panel.peaks + n * W);
      Vec peak = before;
      for (i64 key = 0; key < count; key++) {
        const Vec masked = splat(key) < ends ? load(score + key * LANE_COUNT) : splat(-INFINITY);
        store(score + key * LANE_COUNT, masked);
        peak = vmax(masked, peak);
      }
      shrink[n] = exp2(before - peak);
      Vec total = load(panel.totals + n * W) * shrink[n];
      for (i64 key = 0; key < count; key++) {
        const Vec weight = exp2(load(score + key * LANE_COUNT) - peak);
        store(score + key * LANE_COUNT, weight);
        total += weight;
      }
      store(panel.peaks + n * W, peak);
      store(panel.totals + n * W, total);
    }
  }

  // Adds the weighted values to R dimensions from `d` on, and meanwhile fetches those of the next block.
  __attribute__((noinline)) void mix(float* means, i64 d, i64 count) {
    float* target = means + d * LANE_COUNT;
    const float *value = block + d, *weight = scores;
    const i64 stride = this->stride, ahead = d * key_bytes / rank;
    Vec sums[R][N];
    UNROLL for (int r = 0; r < R; r++)
      UNROLL for (int n = 0; n < N; n++) sums[r][n] = load(target + (r * N + n) * W) * shrink[n];
    for (i64 key = 0; key < count; key++, value += stride, weight += LANE_COUNT) {
      Vec weights[N];
      UNROLL for (int n = 0; n < N; n++) weights[n] = load(weight + n * W);
      __builtin_prefetch(coming[key] + ahead, 0, 2);
      UNROLL for (int r = 0; r < R; r++) {
        const Vec left = splat(value[r]);
        UNROLL for (int n = 0; n < N; n++) sums[r][n] = madd(left, weights[n], sums[r][n]);
      }
    }
    UNROLL for (int r = 0; r < R; r++)
      UNROLL for (int n = 0; n < N; n++) store(target + (r * N + n) * W, sums[r][n]);
  }

  const i64 dim, rank, stride, key_bytes, panels, panel_floats;
  float *scores, *memory;
  Vec shrink[N];
};

// How many queries a task takes. It shares the upcast of its keys, but there must be a task for each thread.
inline i64 queries_per_task(i64 queries, i64 threads) {
  const i64 share = ceil_div(queries, threads);
  return share <= W ? W : std::min<i64>(64, round_up(share, 2 * W));
}
