// A pool for loops that last microseconds.
//
// Threads claim tasks instead of meeting at a barrier, so one that has lost its core between
// tasks delays nobody. Helpers spin through the gaps of a step and sleep when steps stop.
#pragma once

#include <atomic>
#include <chrono>
#include <condition_variable>
#include <mutex>
#include <thread>
#include <vector>

#include "amx.h"
#include "tile.h"

class Threads {
 public:
  explicit Threads(int count) : cursors(count) {
    for (int i = 1; i < count; i++) helpers.emplace_back([this, i] { help(i); });
  }

  ~Threads() {
    stopping = true;
    wake();
    for (auto& helper : helpers) helper.join();
  }

  i64 count() const { return helpers.size() + 1; }

  // Tasks start in order.
  template <class Body>
  void run(i64 tasks, const Body& body, bool shared = false) {
    if (tasks <= 1 || helpers.empty()) {
      for (i64 task = 0; task < tasks; task++) body(task);
      return;
    }
    job = {[](const void* body, i64 task) { (*static_cast<const Body*>(body))(task); }, &body, tasks, shared};
    if (shared)
      for (i64 t = 0; t < count(); t++) cursors[t].next.store(cut(tasks, count(), t), std::memory_order_relaxed);
    finished.store(0, std::memory_order_relaxed);
    unclaimed = tasks;
    if (sleepers) wake();
    work(0);
    for (int spins = 0; finished.load(std::memory_order_acquire) < tasks; spins++) wait(spins);
  }

  // Each thread starts on a share of its own, so that it meets the rows that its last kernel left in its cache.
  template <class Body>
  void share(i64 tasks, const Body& body) {
    run(tasks, body, true);
  }

  // Runs body(row) for each row, in tasks big enough to be worth handing to another core.
  template <class Body>
  void rows(i64 rows, i64 width, const Body& body) {
    const i64 per_task = std::max(ceil_div(8192, width), rows / (8 * count()));
    share(ceil_div(rows, per_task), [&](i64 task) {
      for (i64 row = task * per_task; row < std::min(rows, (task + 1) * per_task); row++) body(row);
    });
  }

 private:
  static constexpr int BUSY_SPINS = 512;
  static constexpr std::chrono::microseconds PATIENCE{1000};

  static void wait(int spins) { spins < BUSY_SPINS ? relax() : std::this_thread::yield(); }

  void wake() {
    std::lock_guard<std::mutex> lock(bed);
    alarm.notify_all();
  }

  // For a thread that has claimed one, so one is left.
  i64 nearest_task(int thread) {
    for (i64 t = thread;; t = (t + 1) % count())
      if (const i64 task = cursors[t].next++; task < cut(job.tasks, count(), t + 1)) return task;
  }

  void work(int thread) {
    i64 left = unclaimed;
    while (left > 0) {
      if (!unclaimed.compare_exchange_weak(left, left - 1)) continue;
      job.call(job.body, job.shared ? nearest_task(thread) : job.tasks - left);  // the claim keeps the job alive
      finished.fetch_add(1, std::memory_order_release);
      left = unclaimed;
    }
  }

  void help(int thread) {
    FlushSubnormals flush;
    MatrixUnit unit;
    while (!stopping) {
      work(thread);
      const auto idle_since = std::chrono::steady_clock::now();
      for (int spins = 0; !unclaimed && !stopping; spins++) {
        wait(spins);
        if (spins < BUSY_SPINS || std::chrono::steady_clock::now() - idle_since < PATIENCE) continue;
        std::unique_lock<std::mutex> lock(bed);
        sleepers++;
        if (!unclaimed && !stopping) alarm.wait(lock);
        sleepers--;
        break;
      }
    }
  }

  struct Job {
    void (*call)(const void*, i64);
    const void* body;
    i64 tasks;
    bool shared;
  } job{};
  struct alignas(64) Cursor { std::atomic<i64> next; };
  std::vector<Cursor> cursors;
  alignas(64) std::atomic<i64> unclaimed{0};
  alignas(64) std::atomic<i64> finished{0};
  alignas(64) std::atomic<int> sleepers{0};
  std::atomic<bool> stopping{false};
  std::mutex bed;
  std::condition_variable alarm;
  std::vector<std::thread> helpers;
};

// This thread's working memory, aligned for vectors. Valid until the thread asks again.
inline char* scratch(i64 bytes) {
  struct alignas(64) Line { char bytes[64]; };
  thread_local std::vector<Line> lines;
  if ((i64)lines.size() * 64 < bytes) lines.resize(ceil_div(bytes, 64));
  return lines.data()->bytes;
}
