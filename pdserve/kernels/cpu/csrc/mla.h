// Multi-head latent attention (MLA), in the absorbed form for prefill and decode alike.
//
// Expanding the keys would cost a long prefill less, but would round differently, and a token's
// result would then depend on how its prompt was cut into chunks.
#pragma once

#include "grouped_gemm.h"
#include "mla_cache.h"

struct LatentAttention {
  const i64* sequences;
  const float *q, *selection;
  float *narrow, *wide, *out;  // the first two are working memory: (head, row, dim)
  i64 heads, top_k;
  double scale;
  SharedKeys keys;
  RopeSlice rope;
  Stack absorb, expand;

  i64 rows() const { return keys.starts[*sequences]; }
  i64 query_dim() const { return rope.start + 2 * rope.pairs; }

  // A row with no more tokens than the selection holds has selected them all.
  i64 visible(i64 sequence, i64 row) const {
    const i64 all = keys.position(sequence, row) + 1;
    return top_k ? std::min(all, top_k) : all;
  }
};

// Queries of one sequence that go through the same list of keys. Query i is head i % heads of row i / heads.
struct LatentRun { i64 sequence, first, count, keys; };

// Takes the run's absorbed queries from `wide`, and leaves their means of the latents there.
template <int N>
class LatentTask {
 public:
  LatentTask(const LatentAttention& op, const LatentRun& run)
      : op(op), run(run), dim(op.keys.dim), rank(op.absorb.width), stride(op.keys.stride()),
        panels(ceil_div(run.count, LANE_COUNT)), panel_floats((dim + round_up(rank, R) + 3) * LANE_COUNT) {
    const i64 row = run.first / op.heads;
    if (op.top_k && op.keys.position(run.sequence, row) >= op.top_k) selected = op.selection + row * op.top_k;
    const i64 floats = KEY_BLOCK * (stride + LANE_COUNT) + panels * panel_floats;
    block = reinterpret_cast<float*>(scratch(floats * sizeof(float)));
    scores = block + KEY_BLOCK * stride;
    memory = scores + KEY_BLOCK * LANE_COUNT;
  }

  void compute() {
    std::fill_n(memory, panels * panel_floats, 0.f);
    each_query([&](const Panel& panel, i64 lane, i64 row, i64 head, float* wide) {
      const float scale = op.scale * LOG2_E;
      const float* rest = op.q + (row * op.heads + head) * op.query_dim() + op.rope.start;
      guard_query(wide, rank, op.keys.dtype);
      if (is_narrow(op.keys.dtype) && !fits(rest, dim - rank, FLOAT16)) wide[0] = NAN;
      for (i64 d = 0; d < rank; d++) panel.queries[d * LANE_COUNT + lane] = wide[d] * scale;
      op.rope.apply(row, rest, panel.queries + rank * LANE_COUNT + lane, LANE_COUNT, scale);
      panel.ends[lane] = op.visible(run.sequence, row);
      panel.peaks[lane] = -1e30f;
    });
    locate(0);
    for (i64 start = 0; start < run.keys; start += KEY_BLOCK) {
      op.keys.upcast(coming, std::min(KEY_BLOCK, run.keys - start), block);
      locate(start + KEY_BLOCK);
      for (i64 p = 0; p < panels; p++) {
        const Panel panel = at(p);
        const i64 count = std::min(KEY_BLOCK, i64(*std::max_element(panel.ends, panel.ends + LANE_COUNT)) - start);
        if (count <= 0) continue;
        for (i64 key = 0; key < count; key += R) score(panel.queries, key);
        soften(panel, start, count);
        for (i64 d = 0; d < rank; d += R) mix(panel.means, d, count);
      }
    }
    each_query([&](const Panel& panel, i64 lane, i64, i64, float* wide) {
      const float inverse = 1.f / panel.totals[lane];
      for (i64 d = 0; d < rank; d++) wide[d] = panel.means[d * LANE_COUNT + lane] * inverse;
    });
  }

 private:
  static constexpr int R = LANE_TILE<N>, LANE_COUNT = N * W;

  struct Panel { float *ends, *peaks, *totals, *queries, *means; };

  Panel at(i64 index) const {
    float* from = memory + index * panel_floats;
    return {from, from + LANE_COUNT, from + 2 * LANE_COUNT, from + 3 * LANE_COUNT, from + (3 + dim) * LANE_COUNT};
  }

  template <class Body>
  void each_query(Body body) const {
    for (i64 i = 0; i < run.count; i++) {
      const i64 row = (run.first + i) / op.heads, head = (run.first + i) % op.heads;
      body(at(i / LANE_COUNT), i % LANE_COUNT, row, head, op.wide + (head * op.rows() + row) * rank);
    }
  }

  // Finds the keys of a block. Past the last key, it repeats that one.
  void locate(i64 start) {
    for (i64 k = 0; k < KEY_BLOCK; k++) {
      const i64 index = std::min(start + k, run.keys - 1);
      coming[k] = op.keys.key(run.sequence, selected ? i64(selected[index]) : index);
    }
  }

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

  // Adds the weighted latents to R dimensions from `d` on, and meanwhile fetches those of the next block.
  __attribute__((noinline)) void mix(float* means, i64 d, i64 count) {
    float* target = means + d * LANE_COUNT;
    const float *value = block + d, *weight = scores;
    const i64 stride = this->stride, ahead = d * op.keys.key_bytes() / rank;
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

  const LatentAttention& op;
  const LatentRun run;
  const i64 dim, rank, stride, panels, panel_floats;
  const float* selected = nullptr;
  float *block, *scores, *memory;
  Vec shrink[N];
  const char* coming[KEY_BLOCK];
};

inline std::vector<LatentRun> latent_runs(const LatentAttention& op, i64 threads) {
  // A run shares the upcast of its keys, but there must be a run for each thread.
  const i64 share = ceil_div(op.rows() * op.heads, threads);
  const i64 most = share <= W ? W : std::min<i64>(64, round_up(share, 2 * W));
  std::vector<LatentRun> runs;
  for (i64 s = 0; s < *op.sequences; s++)
    for (i64 row = op.keys.starts[s], stop = op.keys.starts[s + 1], end; row < stop; row = end) {
      end = op.top_k ? std::clamp(row + op.top_k - op.keys.position(s, row), row + 1, stop) : stop;
      for (i64 first = row * op.heads; first < end * op.heads; first += most) {
        const i64 count = std::min(most, end * op.heads - first);
        runs.push_back({s, first, count, op.visible(s, (first + count - 1) / op.heads)});
      }
    }
  // Longest first, so that the threads finish together.
  std::stable_sort(runs.begin(), runs.end(), [](auto& a, auto& b) { return a.count * a.keys > b.count * b.keys; });
  return runs;
}

EXPORT void pd_latent_attention(Threads& threads, const LatentAttention& op) {
  const i64 rows = op.rows(), heads = op.heads, plain = op.absorb.depth, value = op.expand.width;
  const auto by_head = [=](i64 query) { return query % heads * rows + query / heads; };
  std::vector<i64> starts(heads + 1);
  for (i64 head = 0; head <= heads; head++) starts[head] = head * rows;

  threads.rows(rows * heads, plain,
               [&](i64 i) { std::copy_n(op.q + i * op.query_dim(), plain, op.narrow + by_head(i) * plain); });
  grouped(threads, op.absorb, op.narrow, op.wide, starts);
  const std::vector<LatentRun> runs = latent_runs(op, threads.count());
  threads.run(runs.size(), [&](i64 task) {
    with_constant<2>(runs[task].count > W ? 2 : 1, [&](auto N) { LatentTask<N()>(op, runs[task]).compute(); });
  });
  grouped(threads, op.expand, op.wide, op.narrow, starts);
  threads.rows(rows * heads, value,
               [&](i64 i) { std::copy_n(op.narrow + by_head(i) * value, value, op.out + i * value); });
}
