// A mixture of experts: each row's choice, and the products of the rows sorted by expert.
#pragma once

#include <numeric>

#include "top_k.h"
#include "grouped_gemm.h"

enum Scoring : i64 { SOFTMAX, SIGMOID, SQRT_SOFTPLUS };
constexpr float NO_EXPERT = -1;

struct Route {
  const i64* rows;
  const float *logits, *bias, *fixed_experts;
  float* out;  // a row is `top_k` experts, then their weights
  i64 experts, top_k, groups, top_groups, group_score_terms;
  Scoring scoring;
  i64 chooses_by_logits, normalize;
  double scale;

  void score(const float* from, float* scores) const {
    if (scoring == SQRT_SOFTPLUS) {
      for (i64 i = 0; i < experts; i++) scores[i] = std::sqrt(from[i] > 20 ? from[i] : std::log1p(std::exp(from[i])));
      return;
    }
    if (scoring == SIGMOID) {
      for (i64 i = 0; i < experts; i += W) store(scores + i, sigmoid(load(from + i, experts - i)));
      return;
    }
    const float peak = *std::max_element(from, from + experts);
    for (i64 i = 0; i < experts; i += W) store(scores + i, exp2((load(from + i, experts - i) - peak) * LOG2_E));
    const float inverse = 1.f / std::accumulate(scores, scores + experts, 0.f);
    for (i64 i = 0; i < experts; i++) scores[i] *= inverse;
  }

  void bar_groups(float* merits, float* totals, float* spare) const {
    const i64 size = experts / groups;
    for (i64 g = 0; g < groups; g++) {
      totals[g] = 0;
      best(merits + g * size, size, group_score_terms, spare, [&](i64 i) { totals[g] += merits[g * size + i]; });
    }
    float* rest = merits;
    best(totals, groups, top_groups, spare, [&](i64 g) {
      std::fill(rest, merits + g * size, -INFINITY);
      rest = merits + (g + 1) * size;
    });
    std::fill(rest, merits + experts, -INFINITY);
  }

  // Lists each of the `named` experts once, with its score times the number of its mentions.
  void take_fixed(const float* named, const float* scores, float* chosen) const {
    float* weights = chosen + top_k;
    std::partial_sort_copy(named, named + top_k, chosen, chosen + top_k);
    const i64 distinct = std::unique(chosen, chosen + top_k) - chosen;
    for (i64 k = 0; k < distinct; k++) weights[k] = scores[i64(chosen[k])] * std::count(named, named + top_k, chosen[k]);
    for (i64 k = distinct; k < top_k; k++) chosen[k] = NO_EXPERT, weights[k] = 0;
  }

  void choose(i64 row) const {
    const i64 padded = round_up(experts, W);
    float* scores = reinterpret_cast<float*>(scratch(4 * padded * sizeof(float)));
    float *merits = scores + padded, *totals = merits + padded, *spare = totals + padded;
    float *chosen = out + row * 2 * top_k, *weights = chosen + top_k;
    const float* row_logits = logits + row * experts;
    const auto take = [&](i64 i) { chosen[top_k] = scores[i], *chosen++ = i; };
    score(row_logits, scores);
    if (fixed_experts) {
      take_fixed(fixed_experts + row * top_k, scores, chosen);
    } else if (chooses_by_logits) {
      best(row_logits, experts, top_k, spare, take);
    } else {
      for (i64 i = 0; i < experts; i++) merits[i] = bias ? scores[i] + bias[i] : scores[i];
      if (top_groups < groups) bar_groups(merits, totals, spare);
      best(merits, experts, top_k, spare, take);
    }
    const float factor = scale / (normalize ? std::accumulate(weights, weights + top_k, 0.f) + 1e-20f : 1.f);
    for (i64 k = 0; k < top_k; k++) weights[k] *= factor;
  }
};

EXPORT void pd_route(Threads& threads, const Route& op) {
  threads.rows(*op.rows, op.experts * 16, [&](i64 row) { op.choose(row); });
}

struct Mix {
  const i64* rows;
  const float *x, *routes, *residual;
  float *sorted, *inner, *out;  // the first two are working memory, with a row for each choice
  i64 top_k, first, experts, weight_on_input;
  Stack up, down;
};

EXPORT void pd_mix(Threads& threads, const Mix& op) {
  const i64 rows = *op.rows, top_k = op.top_k, depth = op.up.depth, width = op.down.width;
  std::vector<i64> starts(op.experts + 1), places(rows * top_k, -1);
  const auto each_held = [&](auto body) {
    for (i64 row = 0; row < rows; row++)
      for (i64 k = 0; k < top_k; k++) {
        const i64 expert = i64(op.routes[row * 2 * top_k + k]) - op.first;
        if (expert >= 0 && expert < op.experts) body(row * top_k + k, expert);
      }
  };
  each_held([&](i64, i64 expert) { starts[expert + 1]++; });
  std::partial_sum(starts.begin(), starts.end(), starts.begin());
  std::vector<i64> next = starts;
  each_held([&](i64 choice, i64 expert) { places[choice] = next[expert]++; });

  threads.rows(rows * top_k, depth, [&](i64 choice) {
    if (places[choice] < 0) return;
    const i64 row = choice / top_k;
    float* input = op.sorted + places[choice] * depth;
    std::copy_n(op.x + row * depth, depth, input);
    if (!op.weight_on_input) return;
    const float weight = op.routes[(2 * row + 1) * top_k + choice % top_k];
    for (i64 i = 0; i < depth; i++) input[i] *= weight;
  });
  grouped(threads, op.up, op.sorted, op.inner, starts);
  grouped(threads, op.down, op.inner, op.sorted, starts);
  threads.rows(rows, top_k * width, [&](i64 row) {
    const float* weights = op.routes + (2 * row + 1) * top_k;
    const i64* place = &places[row * top_k];
    for (i64 i = 0; i < width; i += W) {
      Vec total{};
      for (i64 k = 0; k < top_k; k++) {
        const Vec weight = splat(op.weight_on_input ? 1.f : weights[k]);
        if (place[k] >= 0) total = madd(weight, load(op.sorted + place[k] * width + i, width - i), total);
      }
      if (op.residual) total += load(op.residual + row * width + i, width - i);
      store(op.out + row * width + i, total, width - i);
    }
  });
}

struct AddRows {
  const i64* rows;
  const float *x, *residual, *gate;
  float* out;
  i64 width;
};

EXPORT void pd_add_rows(Threads& threads, const AddRows& op) {
  threads.rows(*op.rows, op.width, [&](i64 row) {
    const float share = op.gate ? sigmoid(splat(op.gate[row]))[0] : 1.f;
    for (i64 i = row * op.width; i < (row + 1) * op.width; i++)
      op.out[i] = op.x[i] * share + (op.residual ? op.residual[i] : 0.f);
  });
}
