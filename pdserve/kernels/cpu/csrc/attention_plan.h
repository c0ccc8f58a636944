// How a step's attention is shared among threads.
#pragma once

#include <list>
#include <memory>

#include "head_task.h"
#include "panels.h"

constexpr i64 TASK_ROWS = PAIRED<Bfloat> ? 384 : 192;  // queries that share one transposition of the keys

// Cuts a step's attention into tasks, longest first so that the threads finish together.
class AttentionPlan {
 public:
  struct Task { HeadWork work; i64 cost; };
  std::vector<Task> tasks;

  AttentionPlan(const Attention& op, i64 threads) : op(op) {
    const i64 most_tokens = std::max<i64>(1, TASK_ROWS / (op.heads / op.kv_heads));
    std::vector<Run> runs;
    i64 total_cost = 0;
    for (i64 s = 0; s < *op.sequences; s++)
      for (i64 token = op.starts[s], stop = op.starts[s + 1]; token < stop; token += most_tokens) {
        const i64 tokens = std::min(most_tokens, stop - token), position = op.lengths[s] - (stop - token);
        const i64 first_key = op.first_key(position);
        runs.push_back({s, token, tokens, first_key, position + tokens});
        total_cost += op.kv_heads * tokens * (position + tokens - first_key);
      }
    const i64 fair_cost = threads > 1 ? ceil_div(total_cost, TASKS_PER_THREAD * threads) : total_cost;
    for (const Run& run : runs) add(run, fair_cost);
    std::stable_sort(tasks.begin(), tasks.end(), [](const Task& a, const Task& b) { return a.cost > b.cost; });
  }

 private:
  static constexpr i64 TASKS_PER_THREAD = 3;
  static constexpr i64 MOST_SPLIT_ROWS = 32;  // more would need much memory for their segments' states

  // Some consecutive tokens of a sequence, and the keys that any of them sees.
  struct Run { i64 sequence, token, tokens, first_key, end_key; };

  // A run of few rows that would take much more than its share, as in a small decode batch, is split by its keys.
  void add(const Run& run, i64 fair_cost) {
    const i64 rows = run.tokens * (op.heads / op.kv_heads), origin = run.first_key / SEGMENT * SEGMENT;
    const i64 segments = ceil_div(run.end_key - origin, SEGMENT), length = run.end_key - run.first_key;
    // A part starts with none of its keys in the cache, so there is at most one for each whole segment's worth.
    const i64 most_parts = rows <= MOST_SPLIT_ROWS ? std::max<i64>(1, length / SEGMENT) : 1;
    const i64 parts = std::min(most_parts, ceil_div(run.tokens * length, fair_cost));
    for (i64 head = 0; head < op.kv_heads; head++) {
      SplitHead* split = nullptr;
      if (parts > 1) {
        states.emplace_back(new float[segments * SoftmaxState::floats(rows, round_up(op.dim, RUN))]);
        split = &splits.emplace_back();
        split->unfinished = parts;
        split->states = states.back().get();
      }
      for (i64 part = 0; part < parts; part++) {
        const i64 from = cut(segments, parts, part), to = cut(segments, parts, part + 1);
        const i64 first_key = std::max(run.first_key, origin + from * SEGMENT);
        const i64 keys = std::min(run.end_key, origin + to * SEGMENT) - first_key;
        tasks.push_back({{run.sequence, head, run.token, run.tokens, from, to, split}, run.tokens * keys});
      }
    }
  }

  const Attention& op;
  std::list<SplitHead> splits;
  std::vector<std::unique_ptr<float[]>> states;
};
