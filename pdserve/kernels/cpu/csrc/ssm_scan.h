// Many tokens of a recurrence, a chunk at a time, as matrix products.
//
// The columns of a head's matrix never mix, so it is held in panels of 2W columns that each fit the first-level
// cache. The decay between two tokens is a product of the decays between them, never a quotient, so a strong one
// can only round to zero.
#pragma once

#include "ssm_decode.h"
#include "tile.h"

class Scan {
 public:
  // Heads [from, to), which are of one group.
  Scan(const Recurrence& op, i64 sequence, i64 from, i64 to)
      : op(op), sequence(sequence), from(from), to(to), depth(op.key_dim), panels(ceil_div(op.value_dim, PANEL)) {
    const i64 floats = ((to - from) * panels + 1) * depth * PANEL + 3 * CHUNK * depth;
    spare = reinterpret_cast<float*>(scratch(floats * sizeof(float)));
    keys = spare + depth * PANEL, queries = keys + CHUNK * depth, columns = queries + CHUNK * depth;
    held = columns + CHUNK * depth;
  }

  void run() {
    const Sequences& all = op.sequences;
    each_panel([&](i64 head, i64 column, float* panel) {
      gather(panel, op.matrix(all.states[sequence], head), op.value_dim, depth, column);
    });
    for (i64 done = 0; done < all.rows(sequence); done += CHUNK) {
      row = all.starts[sequence] + done, count = std::min(CHUNK, all.rows(sequence) - done);
      const i64 taken = all.snapshots[sequence] < 0 ? 0 : all.snapshot_rows[sequence] - done;
      compare(from / op.share());
      each_panel([&](i64 head, i64 column, float* panel) {
        if (column == 0) weigh(head);
        emit(head, column, panel);
        if (0 < taken && taken <= count) {
          advance(spare, panel, taken);
          scatter(op.matrix(all.snapshots[sequence], head), op.value_dim, spare, depth, column);
        }
        advance(panel, panel, count);
      });
    }
    each_panel([&](i64 head, i64 column, float* panel) {
      scatter(op.matrix(all.states[sequence], head), op.value_dim, panel, depth, column);
    });
  }

 private:
  static constexpr i64 CHUNK = 32, PANEL = 2 * W;

  struct Strided {
    const float* at;
    i64 stride;
    Strided from(i64 row) const { return {at + row * stride, stride}; }
  };

  // out = scale * onto + a @ b, for one panel. Without a scale, a @ b. `onto` has the stride of `out`.
  template <int R>
  __attribute__((noinline)) static void tile(float* out, i64 stride, const float* onto, Strided scale, Strided a,
                                             Strided b, i64 depth) {
    Vec sums[R][2] = {};
    if (scale.at) {
      UNROLL for (int r = 0; r < R; r++)
        UNROLL for (int n = 0; n < 2; n++) sums[r][n] = scale.at[r * scale.stride] * load(onto + r * stride + n * W);
    }
    accumulate(sums, a.at, a.stride, 0, depth, [=](i64 k, int n) LAMBDA { return load(b.at + k * b.stride + n * W); });
    UNROLL for (int r = 0; r < R; r++)
      UNROLL for (int n = 0; n < 2; n++) store(out + r * stride + n * W, sums[r][n]);
  }

  // Calls body(first row, rows as a constant) for tiles of nearly equal height.
  template <class Body>
  INLINE static void each_tile(i64 rows, Body body) {
    const i64 tiles = ceil_div(rows, TILE_ROWS), least = rows / tiles, taller = rows % tiles;
    for (i64 t = 0, first = 0; t < tiles; first += least + (t < taller), t++)
      with_constant<TILE_ROWS>(least + (t < taller), [&](auto R) LAMBDA { body(first, R); });
  }

  template <class Body>
  void each_panel(Body body) {
    float* panel = held;
    for (i64 head = from; head < to; head++)
      for (i64 column = 0; column < op.value_dim; column += PANEL, panel += depth * PANEL) body(head, column, panel);
  }

  void gather(float* panel, const float* source, i64 stride, i64 rows, i64 column) const {
    if (column + PANEL > op.value_dim) std::fill_n(panel, rows * PANEL, 0.f);
    copy(panel, PANEL, source + column, stride, rows, op.value_dim - column);
  }

  void scatter(float* target, i64 stride, const float* panel, i64 rows, i64 column) const {
    copy(target + column, stride, panel, PANEL, rows, op.value_dim - column);
  }

  static void copy(float* target, i64 target_stride, const float* source, i64 source_stride, i64 rows, i64 width) {
    for (i64 r = 0; r < rows; r++, target += target_stride, source += source_stride)
      if (width < PANEL) std::copy_n(source, width, target);
      else store(target, load(source)), store(target + W, load(source + W));
  }

  // What the heads of a group share: each query, and for the delta rule each key, against each key up to its own.
  void compare(i64 group) {
    std::fill(keys + count * depth, keys + CHUNK * depth, 0.f);
    for (i64 t = 0; t < count; t++) op.fetch(row + t, group, keys + t * depth, queries + t * depth);
    for (i64 i = 0; i < depth; i++)
      UNROLL for (i64 t = 0; t < CHUNK; t++) columns[i * CHUNK + t] = keys[t * depth + i];
    for (int side = 0; side <= op.delta(); side++)
      each_tile(count, [&](i64 first, auto R) {
        const Strided left{side ? keys : queries, depth};
        for (i64 s = 0; s < first + R; s += PANEL)
          tile<R>(&scores[side][first][s], CHUNK, nullptr, {}, left.from(first), {columns + s, CHUNK}, depth);
      });
  }

  void weigh(i64 head) {
    for (i64 t = 0; t < count; t++) {
      float decay;
      op.gates(row + t, head, decay, strengths[t]);
      carried[t] = t ? carried[t - 1] * decay : decay;
      for (i64 s = 0; s < CHUNK; s += W) store(&remaining[t][s], t ? load(&remaining[t - 1][s]) * decay : Vec{});
      remaining[t][t] = 1;
    }
    for (int side = 0; side <= op.delta(); side++)
      for (i64 t = 0; t < count; t++)
        for (i64 s = 0; s < CHUNK; s += W)
          store(&mixes[side][t][s], load(&remaining[t][s]) * load(&scores[side][t][s]));
  }

  // Rows lie too far apart for the processor to guess them. Each panel fetches its own outputs, the values of the
  // next panel, and a part of the next chunk's keys and queries.
  INLINE void look_ahead(i64 head, i64 column, i64 first, i64 stop) const {
    const bool last = head + 1 == to && column + PANEL >= op.value_dim;
    const i64 own = op.at(row, head) + column, next = last ? op.at(row + CHUNK, from) : own + PANEL;
    const i64 part = (head - from) * panels * PANEL + column, group = from / op.share();
    const float* key = op.side(row + CHUNK, part >= depth, group) + part - (part >= depth) * depth;
    for (i64 t = first; t < stop; t++)
      for (i64 i = 0; i < PANEL; i += 16) {
        __builtin_prefetch(op.out + own + op.at(t, 0) + i, 1, 2);
        __builtin_prefetch(op.values + next + op.at(t, 0) + i, 0, 2);
        if (part < 2 * depth) __builtin_prefetch(key + t * 2 * op.groups * depth + i, 0, 2);
      }
  }

  // reads = what queries (side 0) or keys read from the matrix and the first `known` updates.
  template <int R>
  INLINE void read(int side, i64 first, i64 known, const float* panel) {
    float* out = reads[first];
    tile<R>(out, PANEL, nullptr, {}, {(side ? keys : queries) + first * depth, depth}, {panel, PANEL}, depth);
    tile<R>(out, PANEL, out, {carried + first, 1}, {mixes[side][first], CHUNK}, {updates[0], PANEL}, known);
  }

  // The chunk's updates and outputs.
  void emit(i64 head, i64 column, const float* panel) {
    const i64 stride = op.heads * op.value_dim;
    gather(values[0], op.values + op.at(row, head), stride, count, column);
    if (op.delta()) {
      each_tile(count, [&](i64 first, auto R) { read<R>(1, first, first, panel), solve(first, first + R); });
    } else {
      for (i64 t = 0; t < count; t++)
        for (i64 i = 0; i < PANEL; i += W) store(&updates[t][i], strengths[t] * load(&values[t][i]));
    }
    each_tile(count, [&](i64 first, auto R) {
      look_ahead(head, column, first, first + R);
      read<R>(0, first, first + R, panel);
    });
    if (!op.delta())
      for (i64 t = 0; t < count; t++)
        for (i64 i = 0; i < PANEL; i += W)
          store(&reads[t][i], madd(splat(op.skip[head]), load(&values[t][i]), load(&reads[t][i])));
    scatter(op.out + op.at(row, head), stride, reads[0], count, column);
  }

  // Within a tile, each update of the delta rule waits for the ones before it.
  void solve(i64 first, i64 stop) {
    for (i64 t = first; t < stop; t++)
      for (i64 i = 0; i < PANEL; i += W) {
        Vec known = load(&reads[t][i]);
        for (i64 s = first; s < t; s++) known = madd(splat(mixes[1][t][s]), load(&updates[s][i]), known);
        store(&updates[t][i], strengths[t] * (load(&values[t][i]) - known));
      }
  }

  // The panel as it is after the chunk's first `tokens`.
  void advance(float* out, const float* panel, i64 tokens) {
    for (i64 s = 0; s < tokens; s++)
      for (i64 i = 0; i < PANEL; i += W) store(&values[s][i], remaining[tokens - 1][s] * load(&updates[s][i]));
    each_tile(depth, [&](i64 first, auto R) {
      tile<R>(out + first * PANEL, PANEL, panel + first * PANEL, {carried + tokens - 1, 0},
              {columns + first * CHUNK, CHUNK}, {values[0], PANEL}, tokens);
    });
  }

  const Recurrence& op;
  const i64 sequence, from, to, depth, panels;
  i64 row, count;                                 // of the chunk
  float *keys, *queries, *columns, *held, *spare;  // `columns` is the keys transposed

  // Of each token: how much of the chunk's first matrix is left, and how much of each update.
  alignas(64) float carried[CHUNK], remaining[CHUNK][CHUNK], strengths[CHUNK];
  alignas(64) float scores[2][CHUNK][CHUNK] = {}, mixes[2][CHUNK][CHUNK];
  alignas(64) float values[CHUNK][PANEL], updates[CHUNK][PANEL], reads[CHUNK][PANEL];
};

// How the heads are cut into tasks changes no bit of the result.
EXPORT void pd_scan(Threads& threads, const Recurrence& op) {
  const Sequences& all = op.sequences;
  const i64 count = *all.count, bytes = op.key_dim * op.value_dim * sizeof(float);
  if (count == 0) return;
  i64 stepped_rows = 0;
  for (i64 sequence = 0; sequence < count; sequence++)
    if (!all.takes_scan(sequence)) stepped_rows += all.rows(sequence);
  if (stepped_rows < all.rows()) {
    // The heads of a task share the keys' scores, and their matrices stay in the second-level cache.
    const i64 fitting = std::clamp<i64>((256 << 10) / bytes, 2, 8);
    const i64 wanted = round_up(op.groups * ceil_div(op.share(), fitting), 2 * threads.count());
    const i64 parts = op.groups * std::min(op.share(), ceil_div(wanted, op.groups));
    threads.run(count * parts, [&](i64 task) {
      const i64 sequence = task / parts, part = task % parts;
      if (all.takes_scan(sequence))
        Scan(op, sequence, cut(op.heads, parts, part), cut(op.heads, parts, part + 1)).run();
    });
  }
  // Long runs of heads, since fetching ahead starts anew with each.
  const i64 runs = std::clamp<i64>(stepped_rows * op.heads * bytes >> 17, 1, 8 * threads.count());
  const i64 parts = std::min(op.heads, ceil_div(runs, count));
  threads.run(count * parts, [&](i64 task) {
    const i64 sequence = task / parts, part = task % parts;
    if (!all.takes_scan(sequence)) Step(op, sequence).run(cut(op.heads, parts, part), cut(op.heads, parts, part + 1));
  });
}
