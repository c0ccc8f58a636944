// Keys that all heads share: the latent, and the index keys.
//
// Many queries read each key, so here the queries lie across the lanes and the keys are
// broadcast. No key is transposed, and no lane's result depends on any other lane.
#pragma once

#include "elementwise.h"
#include "tile.h"

constexpr i64 KEY_BLOCK = 96;  // a multiple of each tile's height

// Rows of a register tile that is N vectors wide.
template <int N>
constexpr int LANE_TILE = 2 * TILE_ROWS / N;

// Of upcast keys: an odd number of cache lines, so that a column of them spreads over the cache.
constexpr i64 key_stride(i64 dim) { return ((ceil_div(dim, 16) + 1) | 1) * 16; }

// Zeroes what follows a block's `count` keys in its last tile.
inline void pad_block(float* block, i64 count, i64 dim) {
  std::fill(block + count * key_stride(dim), block + round_up(count, LANE_TILE<1>) * key_stride(dim), 0.f);
}

template <class T>
INLINE void load_row(float* to, const T* from, i64 count) {
  i64 d = 0;
  for (; d + W <= count; d += W) store(to + d, load(from + d));
  if (d < count) store(to + d, load(from + d, count - d), count - d);
}

// A row of the batch, with its sequence and its position in that.
struct Token { i64 sequence, row, position; };

struct RopeSlice {
  const float* rotation;
  i64 start, pairs, interleaved;

  // Rotates the slice that starts at `from` into every `stride`th float of `to`.
  INLINE void apply(i64 row, const float* from, float* to, i64 stride = 1, float scale = 1) const {
    const float *cos = rotation + row * 2 * pairs, *sin = cos + pairs;
    for (i64 i = 0; i < pairs; i++) {
      const float a = from[interleaved ? 2 * i : i], b = from[interleaved ? 2 * i + 1 : pairs + i];
      to[i * stride] = (a * cos[i] - b * sin[i]) * scale;
      to[(pairs + i) * stride] = (b * cos[i] + a * sin[i]) * scale;
    }
  }
};

struct SharedKeys {
  const void* pool;  // (page, token, dim)
  const int32_t *starts, *lengths, *page_starts, *pages;
  i64 page_size, dim;
  Dtype dtype;

  i64 position(i64 sequence, i64 row) const { return lengths[sequence] - (starts[sequence + 1] - row); }

  const char* key(i64 sequence, uint32_t token) const {
    const i64 page = pages[page_starts[sequence] + token / uint32_t(page_size)];
    return static_cast<const char*>(pool) + (page * page_size + token % uint32_t(page_size)) * key_bytes();
  }

  i64 key_bytes() const { return dim * item_bytes(dtype); }

  std::vector<Token> tokens(i64 sequences) const {
    std::vector<Token> all;
    for (i64 s = 0; s < sequences; s++)
      for (i64 row = starts[s]; row < starts[s + 1]; row++) all.push_back({s, row, position(s, row)});
    return all;
  }

  // Copies `count` keys into `block`, and zeroes the rest of the last tile.
  void upcast(const char* const* keys, i64 count, float* block) const {
    const i64 stride = key_stride(dim), dim = this->dim;
    with_type(dtype, [=](auto type) LAMBDA {
      for (i64 k = 0; k < count; k++)
        load_row(block + k * stride, reinterpret_cast<const decltype(type)*>(keys[k]), dim);
    });
    pad_block(block, count, dim);
  }
};

// sums[key][n] = keys[key] . the queries in the lanes of `panel`, which is (dim, N vectors).
template <int N>
INLINE void score_tile(Vec (&sums)[LANE_TILE<N>][N], const float* keys, i64 stride, const float* panel, i64 dim) {
  accumulate(sums, keys, stride, 0, dim, [=](i64 d, int n) LAMBDA { return load(panel + (d * N + n) * W); });
}

struct WriteLatent {
  const i64* rows;
  const float* x;
  const int32_t* slots;
  void* pool;
  i64 dim;
  Dtype dtype;
  const float *weight, *bias;
  i64 normed, center;
  double eps;
  RopeSlice rope;
};

EXPORT void pd_write_latent(Threads& threads, const WriteLatent& op) {
  threads.rows(*op.rows, op.dim, [&](i64 row) {
    float *plain = reinterpret_cast<float*>(scratch(2 * op.dim * sizeof(float))), *rotated = plain + op.dim;
    std::copy_n(op.x + row * op.dim, op.dim, plain);
    normalize(plain, plain, op.normed, op.weight, op.bias, op.eps, op.center);
    std::copy_n(plain, op.dim, rotated);
    op.rope.apply(row, plain + op.rope.start, rotated + op.rope.start);
    with_type(op.dtype, [&](auto type) {
      auto* to = static_cast<decltype(type)*>(op.pool) + op.slots[row] * op.dim;
      if (fits(rotated, op.dim, op.dtype)) store_row(to, rotated, op.dim);
      else store_poisoned_key(to, op.dim);
    });
  });
}
