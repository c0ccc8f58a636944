// Multi-head latent attention (MLA), in the absorbed form for prefill and decode alike.
//
// Expanding the keys would cost a long prefill less, but would round differently, and a token's
// result would then depend on how its prompt was cut into chunks.
#pragma once

#include "grouped_gemm.h"
#include "lane_softmax.h"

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
void attend_latents(const LatentAttention& op, const LatentRun& run) {
  const i64 dim = op.keys.dim, rank = op.absorb.width, first_row = run.first / op.heads;
  const bool is_sparse = op.top_k && op.keys.position(run.sequence, first_row) >= op.top_k;
  const float* selected = is_sparse ? op.selection + first_row * op.top_k : nullptr;
  LaneSoftmax<N> softmax(run.count, dim, rank, op.keys.key_bytes());
  const auto wide_of = [&](i64 query) { return op.wide + (query % op.heads * op.rows() + query / op.heads) * rank; };

  for (i64 i = 0; i < run.count; i++) {
    const i64 query = run.first + i, row = query / op.heads;
    const auto lane = softmax.lane(i);
    const float scale = op.scale * LOG2_E;
    const float* rest = op.q + query * op.query_dim() + op.rope.start;
    float* wide = wide_of(query);
    guard_query(wide, rank, op.keys.dtype);
    if (is_narrow(op.keys.dtype) && !fits(rest, dim - rank, FLOAT16)) wide[0] = NAN;
    for (i64 d = 0; d < rank; d++) lane.queries[d * N * W] = wide[d] * scale;
    op.rope.apply(row, rest, lane.queries + rank * N * W, N * W, scale);
    *lane.ends = op.visible(run.sequence, row);
    *lane.peaks = -1e30f;
  }

  // Finds the keys of a block. Past the last key, it repeats that one.
  const auto locate = [&](i64 start) {
    for (i64 k = 0; k < KEY_BLOCK; k++) {
      const i64 index = std::min(start + k, run.keys - 1);
      softmax.coming[k] = op.keys.key(run.sequence, selected ? i64(selected[index]) : index);
    }
  };
  locate(0);
  for (i64 start = 0; start < run.keys; start += KEY_BLOCK) {
    op.keys.upcast(softmax.coming, std::min(KEY_BLOCK, run.keys - start), softmax.block);
    locate(start + KEY_BLOCK);
    softmax.add(start);
  }
  for (i64 i = 0; i < run.count; i++) softmax.finish(i, wide_of(run.first + i));
}

inline std::vector<LatentRun> latent_runs(const LatentAttention& op, i64 threads) {
  const i64 most = queries_per_task(op.rows() * op.heads, threads);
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
    with_constant<2>(runs[task].count > W ? 2 : 1, [&](auto N) { attend_latents<N()>(op, runs[task]); });
  });
  grouped(threads, op.expand, op.wide, op.narrow, starts);
  threads.rows(rows * heads, value,
               [&](i64 i) { std::copy_n(op.narrow + by_head(i) * value, value, op.out + i * value); });
}
