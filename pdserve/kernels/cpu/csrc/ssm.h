// What the kernels of Mamba-2 and the gated delta net share. ../../ssm.py defines them.
#pragma once

#include <cmath>

#include "threads.h"

// Calls body(first, count) for each vector of a row, with a count that is constant except at a ragged end.
template <class Body>
INLINE void each_vector(i64 width, Body body) {
  for (i64 i = 0; i + W <= width; i += W) body(i, W);
  if (width % W) body(width - width % W, width % W);
}

inline float sum_of_squares(const float* x, i64 width) {
  Vec total{};
  each_vector(width, [&](i64 i, i64 count) LAMBDA { total = madd(load(x + i, count), load(x + i, count), total); });
  return sum(total);
}

struct Sequences {
  const i64* count;
  const int32_t *starts, *states, *snapshots, *snapshot_rows;
  const int32_t* draft_states;  // for each row

  i64 rows() const { return *count ? starts[*count] : 0; }
  i64 rows(i64 sequence) const { return starts[sequence + 1] - starts[sequence]; }
  bool has_drafts(i64 sequence) const { return draft_states[starts[sequence + 1] - 1] >= 0; }

  // Drafts go a token at a time, as decoding does, since a scan adds in another order.
  bool takes_scan(i64 sequence) const { return rows(sequence) > 1 && !has_drafts(sequence); }

  // Of a sequence that goes a token at a time: the page that gets the state after a new token, counted from 0.
  i64 page_after(i64 sequence, i64 token) const {
    return token ? draft_states[starts[sequence] + token] : states[sequence];
  }
};

struct Recurrence {
  Sequences sequences;
  const float *values, *keys, *steps, *rate, *bias;
  const float* skip;  // null for the delta rule
  float* pages;       // (page, head, key dimension, value dimension)
  float* out;
  i64 heads, groups, key_dim, value_dim;
  double least_step, most_step;

  bool delta() const { return !skip; }
  i64 share() const { return heads / groups; }
  i64 at(i64 row, i64 head) const { return (row * heads + head) * value_dim; }
  const float* side(i64 row, bool query, i64 group) const {
    return keys + ((row * 2 + query) * groups + group) * key_dim;
  }
  float* matrix(i64 page, i64 head) const { return pages + (page * heads + head) * key_dim * value_dim; }

  // By how much a token decays a head's matrix, and how much of its update it adds.
  void gates(i64 row, i64 head, float& decay, float& strength) const {
    const float* inputs = steps + row * heads * (1 + delta()) + head;
    const float x = inputs[0] + bias[head];
    const float step = std::clamp<float>(x > 20 ? x : std::log1p(std::exp(x)), least_step, most_step);
    decay = std::exp(-rate[head] * step);
    strength = delta() ? 1 / (1 + std::exp(-inputs[heads])) : step;
  }

  void fetch(i64 row, i64 group, float* key, float* query) const {
    for (const bool asks : {false, true}) {
      const float* from = side(row, asks, group);
      float* to = asks ? query : key;
      const float scale = delta() ? 1 / std::sqrt((sum_of_squares(from, key_dim) + 1e-6f) * (asks ? key_dim : 1)) : 1;
      each_vector(key_dim, [=](i64 i, i64 count) LAMBDA { store(to + i, load(from + i, count) * scale, count); });
    }
  }
};
