// Attention over a sliding window and compressed entries, with its indexer and its output projection.
#pragma once

#include "compressor.h"
#include "grouped_gemm.h"
#include "indexer.h"
#include "inverse_rms.h"
#include "lane_softmax.h"

EXPORT void pd_select_entries(Threads& threads, const SelectKeys<Entries>& op) { select_keys(threads, op); }

struct CompressedAttention {
  const i64* sequences;
  const float *q, *sinks, *selection;
  float* out;
  i64 heads, window, top_k;
  double scale, eps;
  SharedKeys recent;
  RopeSlice rope;
  Entries entries;
};

// Some heads of one row. Its keys are the tokens of its window, oldest first, and then its entries.
template <int N>
class CompressedTask {
 public:
  CompressedTask(const CompressedAttention& op, const Token& token, i64 first_head, i64 heads)
      : op(op), token(token), first_head(first_head), heads(heads), dim(op.recent.dim),
        in_window(std::min(op.window, token.position + 1)),
        keys(in_window + std::min(op.entries.visible(token), op.top_k ? op.top_k : INT64_MAX)),
        softmax(heads, dim, dim, op.recent.key_bytes()) {}

  void compute() {
    for (i64 i = 0; i < heads; i++) load_query(i);
    for (i64 start = 0; start < keys; start += KEY_BLOCK) {
      const i64 count = std::min(KEY_BLOCK, keys - start);
      for (i64 k = 0; k < count; k++) read(start + k, softmax.block + k * key_stride(dim));
      pad_block(softmax.block, count, dim);
      for (i64 k = 0; k < count; k++) softmax.coming[k] = address(std::min(start + KEY_BLOCK + k, keys - 1));
      softmax.add(start);
    }
    for (i64 i = 0; i < heads; i++) store_result(i);
  }

 private:
  i64 offset(i64 i) const { return (token.row * op.heads + first_head + i) * dim; }

  i64 entry_of(i64 key) const {
    return op.top_k ? i64(op.selection[token.row * op.top_k + key - in_window]) : key - in_window;
  }

  const char* address(i64 key) const {
    if (key >= in_window) return op.entries.address(token, entry_of(key));
    return op.recent.key(token.sequence, token.position + 1 - in_window + key);
  }

  void read(i64 key, float* to) const {
    if (key >= in_window) op.entries.read(token, entry_of(key), to);
    else load_floats(to, address(key), op.recent.dtype, dim);
  }

  // The softmax starts from the sink. A normed query always fits float16, so it needs no guard.
  void load_query(i64 i) {
    const float* query = op.q + offset(i);
    const auto lane = softmax.lane(i);
    const float scale = float(op.scale) * LOG2_E * inverse_rms(query, dim, op.eps);
    for (i64 d = 0; d < op.rope.start; d++) lane.queries[d * N * W] = query[d] * scale;
    op.rope.apply(token.row, query + op.rope.start, lane.queries + op.rope.start * N * W, N * W, scale);
    *lane.ends = keys;
    *lane.peaks = std::max(op.sinks[first_head + i] * LOG2_E, -1e30f);
    *lane.totals = 1;
  }

  void store_result(i64 i) {
    const i64 pairs = op.rope.pairs, start = op.rope.start;
    const float *cos = op.rope.rotation + token.row * 2 * pairs, *sin = cos + pairs;
    float *mean = softmax.spare, *out = op.out + offset(i);
    softmax.finish(i, mean);
    std::copy_n(mean, start, out);
    for (i64 pair = 0; pair < pairs; pair++) {
      const float a = mean[start + pair], b = mean[start + pairs + pair];
      out[start + 2 * pair] = a * cos[pair] + b * sin[pair];
      out[start + 2 * pair + 1] = b * cos[pair] - a * sin[pair];
    }
  }

  const CompressedAttention& op;
  const Token token;
  const i64 first_head, heads, dim, in_window, keys;
  LaneSoftmax<N> softmax;
};

EXPORT void pd_compressed_attention(Threads& threads, const CompressedAttention& op) {
  const std::vector<Token> tokens = op.recent.tokens(*op.sequences);
  const i64 rows = tokens.size(), most = queries_per_task(rows * op.heads, threads.count());
  const i64 parts = ceil_div(op.heads, most);
  threads.run(rows * parts, [&](i64 task) {
    const Token& token = tokens[rows - 1 - task / parts];  // late rows have the most keys, so they start first
    const i64 first = task % parts * most, heads = std::min(most, op.heads - first);
    with_constant<2>(heads > W ? 2 : 1, [&](auto N) { CompressedTask<N()>(op, token, first, heads).compute(); });
  });
}

struct GroupedLinear {
  const i64* rows;
  const float* x;
  float *parts, *products, *out;  // the first two are working memory: (group, row, dim)
  i64 groups;
  Stack stack;
};

EXPORT void pd_grouped_linear(Threads& threads, const GroupedLinear& op) {
  const i64 rows = *op.rows, groups = op.groups, depth = op.stack.depth, width = op.stack.width;
  const auto by_group = [=](i64 part) { return part % groups * rows + part / groups; };
  std::vector<i64> starts(groups + 1);
  for (i64 group = 0; group <= groups; group++) starts[group] = group * rows;
  threads.rows(rows * groups, depth,
               [&](i64 i) { std::copy_n(op.x + i * depth, depth, op.parts + by_group(i) * depth); });
  grouped(threads, op.stack, op.parts, op.products, starts);
  threads.rows(rows * groups, width,
               [&](i64 i) { std::copy_n(op.products + by_group(i) * width, width, op.out + i * width); });
}
