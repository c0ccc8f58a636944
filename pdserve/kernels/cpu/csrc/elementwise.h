// Operations on one token at a time: norms, RoPE and the write to the KV cache.
#pragma once

#include <cmath>

#include "overflow.h"
#include "threads.h"

// RMS norm, or layer norm where `center` is set. `out` may be `x`.
inline void normalize(const float* x, float* out, i64 width, const float* weight, const float* bias,
                      float eps, bool center) {
  float mean = 0;
  if (center) {
    Vec total{};
    for (i64 i = 0; i < width; i += W) total += load(x + i, width - i);
    mean = sum(total) / width;
  }
  Vec squares{};
  for (i64 i = 0; i < width; i += W) {
    store(out + i, load(x + i, width - i) - mean, width - i);
    const Vec centered = load(out + i, width - i);
    squares = madd(centered, centered, squares);
  }
  const float scale = 1.f / std::sqrt(sum(squares) / width + eps);
  for (i64 i = 0; i < width; i += W) {
    const Vec scaled = load(out + i, width - i) * scale * load(weight + i, width - i);
    store(out + i, bias ? scaled + load(bias + i, width - i) : scaled, width - i);
  }
}

struct Norm {
  const i64* rows;
  const float *x, *weight, *bias, *residual;
  float* out;
  i64 width, center;
  double eps, scale;
};

EXPORT void pd_norm(Threads& threads, const Norm& op) {
  threads.rows(*op.rows, op.width, [&](i64 row) {
    const i64 start = row * op.width;
    normalize(op.x + start, op.out + start, op.width, op.weight, op.bias, op.eps, op.center);
    if (op.residual)
      for (i64 i = start; i < start + op.width; i++) op.out[i] += op.residual[i];
    if (op.scale != 1)
      for (i64 i = start; i < start + op.width; i++) op.out[i] *= float(op.scale);
  });
}

struct Product {
  const i64* rows;
  const float *x, *y;
  float* out;
  i64 width;
};

EXPORT void pd_multiply(Threads& threads, const Product& op) {
  threads.rows(*op.rows, op.width, [&](i64 row) {
    for (i64 i = row * op.width; i < (row + 1) * op.width; i++) op.out[i] = op.x[i] * op.y[i];
  });
}

struct Select {
  const i64* rows;
  const float* x;
  const int32_t* chosen;
  float* out;
  i64 width;
};

EXPORT void pd_select(Threads& threads, const Select& op) {
  threads.rows(*op.rows, op.width, [&](i64 row) {
    std::copy_n(op.x + op.chosen[row] * op.width, op.width, op.out + row * op.width);
  });
}

struct Rotation {
  const i64* rows;
  const int32_t* positions;
  const float* frequencies;
  float* out;  // a row is `pairs` cosines, then `pairs` sines
  i64 pairs;
  double scale;
};

EXPORT void pd_rotation(Threads& threads, const Rotation& op) {
  threads.rows(*op.rows, op.pairs * 16, [&](i64 row) {
    float* out = op.out + row * 2 * op.pairs;
    for (i64 i = 0; i < op.pairs; i++) {
      const float angle = float(op.positions[row]) * op.frequencies[i];
      out[i] = std::cos(angle) * float(op.scale);
      out[op.pairs + i] = std::sin(angle) * float(op.scale);
    }
  });
}

struct QKMeanSquares {
  const i64* rows;
  const float* qkv;
  float* out;
  i64 width, q_width, k_width;
  double scale;
};

inline float mean_square(const float* x, i64 width) {
  Vec squares{};
  for (i64 i = 0; i < width; i += W) {
    const Vec some = load(x + i, width - i);
    squares = madd(some, some, squares);
  }
  return sum(squares) / width;
}

EXPORT void pd_qk_mean_squares(Threads& threads, const QKMeanSquares& op) {
  threads.rows(*op.rows, op.q_width + op.k_width, [&](i64 row) {
    const float* q = op.qkv + row * op.width;
    op.out[2 * row] = mean_square(q, op.q_width) * float(op.scale);
    op.out[2 * row + 1] = mean_square(q + op.q_width, op.k_width) * float(op.scale);
  });
}

struct WriteKV {
  const i64* rows;
  const float *qkv, *rotation, *q_weight, *k_weight;
  const int32_t* slots;
  void* pool;  // (page, head, key or value, token, dim)
  float* q;
  i64 heads, kv_heads, dim, page_size, pairs;
  Dtype dtype;
  double eps;
  const float *mean_squares, *v_weight;
  double v_eps;
  const int32_t* positions;
  double beta;  // these three are a `QueryScale`, or zeros
  i64 period, position_offset;

  // Norms and rotates one head of a token's queries, or of its keys.
  void prepare(const float* from, float* to, bool is_key, i64 head, i64 row) const {
    const float* weight = is_key ? k_weight : q_weight;
    if (mean_squares) {
      const float gain = 1.f / std::sqrt(mean_squares[2 * row + is_key] + float(eps));
      for (i64 i = 0; i < dim; i++) to[i] = from[i] * gain * weight[head * dim + i];
    } else if (weight) {
      normalize(from, to, dim, weight, nullptr, eps, false);
    } else {
      std::copy_n(from, dim, to);
    }
    for (i64 i = 0; i < pairs; i += W) {
      const i64 left = pairs - i;
      const float* angle = rotation + row * 2 * pairs + i;
      const Vec cos = load(angle, left), sin = load(angle + pairs, left);
      const Vec a = load(to + i, left), b = load(to + pairs + i, left);
      store(to + i, a * cos - b * sin, left);
      store(to + pairs + i, b * cos + a * sin, left);
    }
  }

  template <class T>
  void token(i64 row) const {
    const float* from = qkv + row * (heads + 2 * kv_heads) * dim;
    const float query_scale = period ? 1 + beta * std::log1p((positions[row] + position_offset) / period) : 1;
    for (i64 h = 0; h < heads; h++) {
      float* query = q + (row * heads + h) * dim;
      prepare(from + h * dim, query, false, h, row);
      if (period)
        for (i64 i = 0; i < dim; i++) query[i] *= query_scale;
      guard_query(query, dim, dtype);
    }
    float* key = reinterpret_cast<float*>(scratch(2 * dim * sizeof(float)));
    float* normed_value = key + dim;
    const i64 page = slots[row] / page_size, offset = slots[row] % page_size;
    for (i64 h = 0; h < kv_heads; h++) {
      prepare(from + (heads + h) * dim, key, true, h, row);
      const float* value = from + (heads + kv_heads + h) * dim;
      if (v_weight) {
        normalize(value, normed_value, dim, v_weight, nullptr, v_eps, false);
        value = normed_value;
      }
      T* to = static_cast<T*>(pool) + ((page * kv_heads + h) * 2 * page_size + offset) * dim;
      const bool value_fits = fits(value, dim, dtype);
      if (value_fits && fits(key, dim, dtype)) store_row(to, key, dim);
      else store_poisoned_key(to, dim);
      if (value_fits) store_row(to + page_size * dim, value, dim);
      else std::fill_n(to + page_size * dim, dim, T{});
    }
  }
};

EXPORT void pd_write_kv(Threads& threads, const WriteKV& op) {
  with_type(op.dtype, [&](auto type) {
    threads.rows(*op.rows, (op.heads + 2 * op.kv_heads) * op.dim, [&](i64 row) { op.token<decltype(type)>(row); });
  });
}
