// The entries of compressed attention: how they are made, and read. ../../compressed.py describes their caches.
#pragma once

#include "mla_cache.h"

// Stores NaN for each number that does not fit.
inline void store_or_nan(char* to, Dtype dtype, const float* from, i64 count) {
  const Vec limit = splat(LARGEST_FINITE[dtype]);
  with_type(dtype, [&](auto type) LAMBDA {
    for (i64 i = 0; i < count; i += W) {
      const Vec x = load(from + i, count - i);
      store(reinterpret_cast<decltype(type)*>(to) + i, vmax(x, -x) <= limit ? x : splat(NAN), count - i);
    }
  });
}

inline void load_floats(float* to, const char* from, Dtype dtype, i64 count) {
  with_type(dtype, [&](auto type) LAMBDA { load_row(to, reinterpret_cast<const decltype(type)*>(from), count); });
}

// A compressor's caches, with the methods of the indexer's `TokenKeys`. A layer without a compressor has all zeros.
struct Entries {
  SharedKeys inputs, slices;
  i64 ratio, dim, newest_start;

  std::vector<Token> tokens(i64 sequences) const { return slices.tokens(sequences); }
  i64 visible(const Token& token) const { return ratio ? (token.position + 1) / ratio : 0; }
  i64 key_bytes() const { return dim * item_bytes(slices.dtype); }

  // Where the last token of its block has this entry.
  const char* finished(i64 sequence, i64 index) const {
    return inputs.key(sequence, (index + 1) * ratio - 1) + newest_start * item_bytes(inputs.dtype);
  }

  bool is_newest(const Token& token, i64 index) const { return (index + 2) * ratio > token.position + 1; }

  // Of an entry's first column.
  const char* address(const Token& token, i64 index) const {
    return is_newest(token, index) ? finished(token.sequence, index) : slices.key(token.sequence, (index + 1) * ratio);
  }

  // Upcasts an entry. The slices within a page lie end to end.
  void read(const Token& token, i64 index, float* to) const {
    if (is_newest(token, index)) return load_floats(to, finished(token.sequence, index), inputs.dtype, dim);
    for (i64 at = (index + 1) * ratio, d = 0; d < dim;) {
      const i64 in_page = slices.page_size - uint32_t(at) % uint32_t(slices.page_size);
      load_floats(to + d, slices.key(token.sequence, at), slices.dtype, std::min(in_page * slices.dim, dim - d));
      at += in_page;
      d += in_page * slices.dim;
    }
  }

  void gather(const Token& token, i64 start, const char* const*, i64 count, float* block) const {
    for (i64 k = 0; k < count; k++) read(token, start + k, block + k * key_stride(dim));
    pad_block(block, count, dim);
  }
};

struct Compress {
  const i64* sequences;
  const float* x;
  const int32_t *input_slots, *slice_slots;
  void *input_pool, *slice_pool;
  Entries entries;
  const float *position_bias, *weight, *frequencies;
  i64 pairs;
  double eps, rope_scale;

  char* input_of(i64 row) const {
    return static_cast<char*>(input_pool) + input_slots[row] * entries.inputs.key_bytes();
  }

  // For each column, the mean of the values of the block that starts at `first`, weighted by the gates' softmax.
  template <class T>
  void pool(i64 sequence, i64 first, float* mean) const {
    struct Source { const T* values; const float* bias; };
    const i64 dim = entries.dim, ratio = entries.ratio, half = entries.inputs.dim / 2;
    std::vector<Source> sources;
    for (i64 at = half > dim && first ? first - ratio : first; at < first + ratio; at++) {
      const i64 column = at < first ? 0 : entries.newest_start;
      const T* stored = reinterpret_cast<const T*>(entries.inputs.key(sequence, at));
      sources.push_back({stored + column, position_bias + at % ratio * half + column});
    }
    for (i64 d = 0; d < dim; d += W) {
      const i64 left = dim - d;
      const auto gate = [&](const Source& source) LAMBDA {
        return load(source.values + half + d, left) + load(source.bias + d, left);
      };
      Vec peak = splat(-INFINITY), total{}, weighted{};
      for (const Source& source : sources) peak = vmax(gate(source), peak);
      for (const Source& source : sources) {
        const Vec share = exp2((gate(source) - peak) * LOG2_E);
        total += share;
        weighted = madd(share, load(source.values + d, left), weighted);
      }
      store(mean + d, weighted / total, left);
    }
  }

  void finish_entry(const Token& token) const {
    const i64 dim = entries.dim, first = token.position + 1 - entries.ratio, plain = dim - 2 * pairs;
    float* mean = reinterpret_cast<float*>(scratch(2 * (dim + pairs) * sizeof(float)));
    float *entry = mean + dim, *rotation = entry + dim;
    with_type(entries.inputs.dtype, [&](auto type) { pool<decltype(type)>(token.sequence, first, mean); });
    normalize(mean, mean, dim, weight, nullptr, eps, false);
    for (i64 i = 0; i < pairs; i++) {
      const float angle = float(first) * frequencies[i];
      rotation[i] = std::cos(angle) * float(rope_scale);
      rotation[pairs + i] = std::sin(angle) * float(rope_scale);
    }
    std::copy_n(mean, plain, entry);
    RopeSlice{rotation, plain, pairs, true}.apply(0, mean + plain, entry + plain);
    const Dtype dtype = entries.inputs.dtype;
    store_or_nan(input_of(token.row) + entries.newest_start * item_bytes(dtype), dtype, entry, dim);
  }

  void store_slice(const Token& token) const {
    const SharedKeys &inputs = entries.inputs, &slices = entries.slices;
    const i64 index = token.position / entries.ratio - 1, start = token.position % entries.ratio * slices.dim;
    float* slice = reinterpret_cast<float*>(scratch(slices.dim * sizeof(float)));
    std::fill_n(slice, slices.dim, 0.f);
    if (index >= 0 && start < entries.dim) {
      const char* from = entries.finished(token.sequence, index) + start * item_bytes(inputs.dtype);
      load_floats(slice, from, inputs.dtype, std::min(slices.dim, entries.dim - start));
    }
    char* to = static_cast<char*>(slice_pool) + slice_slots[token.row] * slices.key_bytes();
    store_or_nan(to, slices.dtype, slice, slices.dim);
  }
};

EXPORT void pd_compress(Threads& threads, const Compress& op) {
  const std::vector<Token> tokens = op.entries.tokens(*op.sequences);
  const i64 width = op.entries.inputs.dim;
  threads.rows(tokens.size(), width, [&](i64 row) {
    store_or_nan(op.input_of(row), op.entries.inputs.dtype, op.x + row * width, width);
  });
  std::vector<Token> block_ends;
  for (const Token& token : tokens)
    if ((token.position + 1) % op.entries.ratio == 0) block_ends.push_back(token);
  threads.rows(block_ends.size(), op.entries.ratio * width, [&](i64 i) { op.finish_entry(block_ends[i]); });
  threads.rows(tokens.size(), op.entries.slices.dim, [&](i64 row) { op.store_slice(tokens[row]); });
}
