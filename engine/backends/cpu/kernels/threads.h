// A thread pool for jobs of a few microseconds.
//
// Each thread starts on its own consecutive share of a job's tasks, which keeps its memory reads in one stream,
// and then takes from the far end of the others' shares. A job ends when its tasks are done, not when every
// thread has looked in, so a thread that is asleep or descheduled delays nobody.
#pragma once

#include <atomic>
#include <chrono>
#include <condition_variable>
#include <mutex>
#include <thread>
#include <vector>

#include "simd.h"

class Threads {
 public:
  explicit Threads(int count) : shares_(count) {
    try {
      for (int thread = 1; thread < count; ++thread) workers_.emplace_back([this, thread] { serve(thread); });
    } catch (...) {
      stop();
      throw;
    }
  }

  ~Threads() { stop(); }

  int count() const { return int(shares_.size()); }

  // Calls task(index, thread) for each index below `tasks`. The caller is thread 0.
  template <class Task>
  void run(int tasks, const Task& task) {
    if (tasks <= 1 || count() == 1) {
      for (int index = 0; index < tasks; ++index) task(index, 0);
      return;
    }
    auto call = [](const void* erased, Span span, int thread) {
      for (uint32_t i = span.next; i < span.end; ++i) (*static_cast<const Task*>(erased))(int(i), thread);
    };
    unfinished_.store(tasks, std::memory_order_relaxed);
    for (int thread = count() - 1; thread >= 0; --thread) {
      auto edge = [&](int64_t i) { return uint32_t((i * tasks + count() - 1) / count()); };
      shares_[thread].task = &task, shares_[thread].call = call;
      shares_[thread].span.store({edge(thread), edge(thread + 1)});
    }
    if (sleepers_.load() > 0) wake();
    work(0);
    for (int spins = 0; unfinished_.load(std::memory_order_acquire) > 0; ++spins) pause(spins);
  }

 private:
  struct alignas(8) Span {
    uint32_t next, end;
  };
  // All that a thread needs to start lies in one cache line: each can take 250 ns to come from another core.
  struct alignas(128) Share {
    std::atomic<Span> span{Span{0, 0}};
    const void* task = nullptr;
    void (*call)(const void*, Span, int) = nullptr;
  };

  static constexpr int kBusySpins = 1024;  // then offer the core to other processes between looks
  static constexpr std::chrono::milliseconds kWakefulness{1};  // longer than Python takes between two steps

  static void pause(int spins) { spins < kBusySpins ? simd::relax() : std::this_thread::yield(); }

  // Tasks from the front or the back of a share: a part of those left, since a claim waits for all earlier writes.
  Span claim(int owner, bool front) {
    Span span = shares_[owner].span.load(std::memory_order_relaxed);
    while (span.next < span.end) {
      uint32_t size = (span.end - span.next + 2) / 3, cut = front ? span.next + size : span.end - size;
      Span head{span.next, cut}, tail{cut, span.end};
      if (shares_[owner].span.compare_exchange_weak(span, front ? tail : head)) return front ? head : tail;
    }
    return {0, 0};
  }

  // A share's task is read only after a claim, and a job cannot end while a claim is unreported: so it is that job's.
  void work(int thread) {
    int done = 0;
    for (int offset = 0; offset < count(); ++offset) {
      int owner = (thread + offset) % count();
      const Share& share = shares_[owner];
      for (Span span; span = claim(owner, offset == 0), span.next < span.end; done += span.end - span.next) {
        share.call(share.task, span, thread);
      }
    }
    if (done) unfinished_.fetch_sub(done, std::memory_order_release);
  }

  bool has_work(int thread) const {
    Span span = shares_[thread].span.load();
    return span.next < span.end;
  }

  void serve(int thread) {
    while (!stopping_.load()) {
      await_work(thread);
      work(thread);
    }
  }

  void await_work(int thread) {
    std::chrono::steady_clock::time_point drowsy;
    for (int spins = 0; !has_work(thread); ++spins) {
      pause(spins);
      if (spins == kBusySpins) drowsy = std::chrono::steady_clock::now() + kWakefulness;
      if (spins > kBusySpins && std::chrono::steady_clock::now() > drowsy) return sleep(thread);
    }
  }

  void sleep(int thread) {
    std::unique_lock lock(mutex_);
    ++sleepers_;
    if (!has_work(thread) && !stopping_.load()) alarm_.wait(lock);
    --sleepers_;
  }

  void wake() {
    std::lock_guard lock(mutex_);
    alarm_.notify_all();
  }

  void stop() {
    stopping_.store(true);
    wake();
    for (std::thread& worker : workers_) worker.join();
  }

  std::vector<Share> shares_;
  std::vector<std::thread> workers_;
  std::mutex mutex_;
  std::condition_variable alarm_;
  std::atomic<int> sleepers_{0};
  std::atomic<bool> stopping_{false};
  alignas(128) std::atomic<int> unfinished_{0};
};
