// A work-stealing thread pool for parallel loops that last a few microseconds.
//
// parallel_for gives each thread a queue, which is one consecutive range of the task indices. A thread takes tasks from
// the front of its own queue, which keeps its memory reads sequential, and then steals from the back of the others.
// The loop ends when all tasks are done, with no barrier, so a sleeping or descheduled thread delays nobody.
#pragma once

#include <atomic>
#include <chrono>
#include <condition_variable>
#include <mutex>
#include <thread>
#include <vector>

#include "simd.h"

class ThreadPool {
 public:
  explicit ThreadPool(int num_threads) : queues_(num_threads) {
    try {
      for (int thread = 1; thread < num_threads; ++thread) {
        workers_.emplace_back([this, thread] { worker_loop(thread); });
      }
    } catch (...) {
      stop();
      throw;
    }
  }

  ~ThreadPool() { stop(); }

  int size() const { return int(queues_.size()); }

  // Calls task(index, thread) for each index below `num_tasks`. The caller takes part as thread 0.
  template <class Task>
  void parallel_for(int num_tasks, const Task& task) {
    if (num_tasks <= 1 || size() == 1) {
      for (int index = 0; index < num_tasks; ++index) task(index, 0);
      return;
    }
    auto run_range = [](const void* erased_task, TaskRange range, int thread) {
      for (uint32_t i = range.begin; i < range.end; ++i) (*static_cast<const Task*>(erased_task))(int(i), thread);
    };
    num_unfinished_.store(num_tasks, std::memory_order_relaxed);
    for (int thread = size() - 1; thread >= 0; --thread) {
      auto first_task_of = [&](int64_t owner) { return uint32_t((owner * num_tasks + size() - 1) / size()); };
      queues_[thread].task = &task;
      queues_[thread].run_range = run_range;
      queues_[thread].range.store({first_task_of(thread), first_task_of(thread + 1)});
    }
    if (num_sleeping_.load() > 0) wake_all();
    drain_queues(0);
    for (int spins = 0; num_unfinished_.load(std::memory_order_acquire) > 0; ++spins) back_off(spins);
  }

 private:
  struct alignas(8) TaskRange {
    uint32_t begin, end;
  };
  // All that a thread needs to start is in one cache line, because a line can take 250 ns to come from another core.
  struct alignas(128) Queue {
    std::atomic<TaskRange> range{TaskRange{0, 0}};
    const void* task = nullptr;
    void (*run_range)(const void*, TaskRange, int) = nullptr;
  };

  // A waiting thread spins, then yields between polls, and finally sleeps. Both limits are estimates that trade wake-up
  // latency against CPU time. The second is meant to outlast Python's work between two steps.
  static constexpr int kSpinsBeforeYield = 1024;
  static constexpr std::chrono::milliseconds kIdleTimeBeforeSleep{1};

  static void back_off(int spins) { spins < kSpinsBeforeYield ? simd::cpu_relax() : std::this_thread::yield(); }

  // Claims a third of the tasks that are left in a queue. Claiming one at a time would be slow, because each
  // compare-and-swap waits for all of the thread's earlier writes.
  TaskRange claim(int owner, bool from_front) {
    TaskRange range = queues_[owner].range.load(std::memory_order_relaxed);
    while (range.begin < range.end) {
      uint32_t num_claimed = (range.end - range.begin + 2) / 3;
      uint32_t split = from_front ? range.begin + num_claimed : range.end - num_claimed;
      TaskRange front{range.begin, split}, back{split, range.end};
      if (queues_[owner].range.compare_exchange_weak(range, from_front ? back : front)) {
        return from_front ? front : back;
      }
    }
    return {0, 0};
  }

  // Runs tasks until no queue has any left. `Queue::task` needs no lock: it is read only after a successful claim, and
  // the loop that it belongs to cannot end until the claimed tasks have been subtracted from `num_unfinished_`.
  void drain_queues(int thread) {
    int num_done = 0;
    for (int offset = 0; offset < size(); ++offset) {
      int owner = (thread + offset) % size();
      const Queue& queue = queues_[owner];
      while (true) {
        TaskRange range = claim(owner, offset == 0);
        if (range.begin >= range.end) break;
        queue.run_range(queue.task, range, thread);
        num_done += range.end - range.begin;
      }
    }
    if (num_done) num_unfinished_.fetch_sub(num_done, std::memory_order_release);
  }

  bool has_work(int thread) const {
    TaskRange range = queues_[thread].range.load();
    return range.begin < range.end;
  }

  void worker_loop(int thread) {
    while (!stopping_.load()) {
      wait_for_work(thread);
      drain_queues(thread);
    }
  }

  void wait_for_work(int thread) {
    std::chrono::steady_clock::time_point sleep_at;
    for (int spins = 0; !has_work(thread); ++spins) {
      back_off(spins);
      if (spins == kSpinsBeforeYield) sleep_at = std::chrono::steady_clock::now() + kIdleTimeBeforeSleep;
      if (spins > kSpinsBeforeYield && std::chrono::steady_clock::now() > sleep_at) return sleep(thread);
    }
  }

  void sleep(int thread) {
    std::unique_lock lock(mutex_);
    ++num_sleeping_;
    if (!has_work(thread) && !stopping_.load()) wake_up_.wait(lock);
    --num_sleeping_;
  }

  void wake_all() {
    std::lock_guard lock(mutex_);
    wake_up_.notify_all();
  }

  void stop() {
    stopping_.store(true);
    wake_all();
    for (std::thread& worker : workers_) worker.join();
  }

  std::vector<Queue> queues_;
  std::vector<std::thread> workers_;
  std::mutex mutex_;
  std::condition_variable wake_up_;
  std::atomic<int> num_sleeping_{0};
  std::atomic<bool> stopping_{false};
  alignas(128) std::atomic<int> num_unfinished_{0};
};
