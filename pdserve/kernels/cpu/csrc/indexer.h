// The indexer of sparse attention: it scores each earlier token for each row, and keeps the best.
#pragma once

#include <memory>

#include "top_k.h"
#include "mla_cache.h"

// The keys that an indexer chooses from: here, a row's own token and those before it.
struct TokenKeys : SharedKeys {
  i64 visible(const Token& token) const { return token.position + 1; }
  const char* address(const Token& token, i64 index) const { return key(token.sequence, index); }

  // Upcasts `count` keys from `start` on, whose addresses are given.
  void gather(const Token&, i64, const char* const* addresses, i64 count, float* block) const {
    upcast(addresses, count, block);
  }
};

template <class Keys>
struct SelectKeys {
  const i64* sequences;
  const float *q, *weights;
  float* out;
  i64 heads, top_k;
  Keys keys;
  RopeSlice rope;

  static constexpr int R = LANE_TILE<2>;
  static constexpr i64 SPAN = 32 * KEY_BLOCK;  // keys that one task scores

  // Adds weight * relu(score) of a panel of heads to a vector for each of R keys.
  __attribute__((noinline)) void tile(const float* block, const float* panel, float* totals) const {
    Vec sums[R][2] = {};
    score_tile<2>(sums, block, key_stride(keys.dim), panel + 2 * W, keys.dim);
    UNROLL for (int r = 0; r < R; r++) {
      Vec total = load(totals + r * W);
      UNROLL for (int n = 0; n < 2; n++) total = madd(vmax(Vec{}, sums[r][n]), load(panel + n * W), total);
      store(totals + r * W, total);
    }
  }

  void score(const Token& token, i64 from, i64 to, float* scores) const {
    const i64 row = token.row, dim = keys.dim, stride = key_stride(dim);
    const i64 panels = ceil_div(heads, 2 * W), size = (1 + dim) * 2 * W;
    float* block = reinterpret_cast<float*>(scratch((KEY_BLOCK * (stride + W) + panels * size) * sizeof(float)));
    float *totals = block + KEY_BLOCK * stride, *memory = totals + KEY_BLOCK * W;
    std::fill_n(memory, panels * size, 0.f);
    for (i64 head = 0; head < heads; head++) {  // a lane holds a head's weight, and then its query
      float* lane = memory + head / (2 * W) * size + head % (2 * W);
      const float* query = q + (row * heads + head) * dim;
      lane[0] = weights[row * heads + head];
      for (i64 d = 0; d < dim; d++) lane[(1 + d) * 2 * W] = query[d];
      rope.apply(row, query + rope.start, lane + (1 + rope.start) * 2 * W, 2 * W);
    }
    const char* coming[KEY_BLOCK];
    const auto locate = [&](i64 start) {
      for (i64 k = 0; k < KEY_BLOCK; k++) coming[k] = keys.address(token, std::min(start + k, to - 1));
    };
    locate(from);
    for (i64 start = from; start < to; start += KEY_BLOCK) {
      const i64 count = std::min(KEY_BLOCK, to - start);
      keys.gather(token, start, coming, count, block);
      locate(start + KEY_BLOCK);
      std::fill_n(totals, KEY_BLOCK * W, 0.f);
      for (i64 p = 0; p < panels; p++)
        for (i64 key = 0; key < count; key += R) {
          for (i64 line = p * 64; line < keys.key_bytes(); line += panels * 64)
            for (int r = 0; r < R; r++) __builtin_prefetch(coming[key + r] + line, 0, 2);
          tile(block + key * stride, memory + p * size, totals + key * W);
        }
      for (i64 key = 0; key < count; key++) {
        const float score = sum(load(totals + key * W));
        scores[start + key] = std::isnan(score) ? INFINITY : score;  // a poisoned token is selected, and so is noticed
      }
    }
  }
};

template <class Keys>
void select_keys(Threads& threads, const SelectKeys<Keys>& op) {
  struct Row : Token { i64 keys; };
  std::vector<Row> all, choosing;
  for (const Token& token : op.keys.tokens(*op.sequences)) {
    const i64 keys = op.keys.visible(token);
    (keys > op.top_k ? choosing : all).push_back({token, keys});
  }
  threads.rows(all.size(), op.top_k, [&](i64 i) {
    for (i64 k = 0; k < op.top_k; k++) op.out[all[i].row * op.top_k + k] = k < all[i].keys ? k : -1;
  });

  // A few rows at a time, so that their scores stay small however long the chunk is.
  const i64 total = choosing.size(), wave = std::min(total, 16 * threads.count());
  i64 longest = 0;
  for (const Row& row : choosing) longest = std::max(longest, row.keys);
  const std::unique_ptr<float[]> scores(new float[wave * longest]);
  for (i64 first = 0, spans = ceil_div(longest, op.SPAN); first < total; first += wave) {
    const i64 count = std::min(wave, total - first);
    threads.run(count * spans, [&](i64 task) {
      const i64 i = task % count, from = task / count * op.SPAN;
      const Row& row = choosing[first + i];
      if (from < row.keys) op.score(row, from, std::min(row.keys, from + op.SPAN), &scores[i * longest]);
    });
    threads.run(count, [&](i64 i) {
      float* out = op.out + choosing[first + i].row * op.top_k;
      float* spare = reinterpret_cast<float*>(scratch(op.top_k * sizeof(float)));
      best(&scores[i * longest], choosing[first + i].keys, op.top_k, spare, [&](i64 key) { *out++ = key; });
    });
  }
}

EXPORT void pd_select_tokens(Threads& threads, const SelectKeys<TokenKeys>& op) { select_keys(threads, op); }
