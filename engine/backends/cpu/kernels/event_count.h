// An event count, on which idle threads sleep until there is work.
//
// A condition variable would make the woken threads take its mutex one after the other. On Linux this class uses a
// futex, so they all start at once. The notifying thread wakes only one sleeper, and that sleeper wakes the rest,
// because the kernel's time for each wake-up would otherwise delay the notifying thread's own work.
#pragma once

#include <atomic>
#include <climits>
#include <cstdint>

// Defining PORTABLE_EVENT_COUNT selects the code for other systems, so that it can be tested on Linux.
#if defined(__linux__) && !defined(PORTABLE_EVENT_COUNT)
#define EVENT_COUNT_USES_FUTEX
#include <linux/futex.h>
#include <sys/syscall.h>
#include <unistd.h>
#else
#include <condition_variable>
#include <mutex>
#endif

class EventCount {
 public:
  // Sleeps until the next notification, unless is_ready() is true. It may also return early.
  template <class Condition>
  void wait_unless(const Condition& is_ready) {
    const uint32_t state = state_.fetch_or(kHasSleepers) | kHasSleepers;
    if (!is_ready()) sleep_while_state_is(state);
    if (must_wake_others_.exchange(false)) wake(INT_MAX);
  }

  // Wakes all sleepers. If there are none, it costs one load. Only one thread may call it at a time.
  void notify_all() {
    if (!(state_.load() & kHasSleepers)) return;
    state_.fetch_add(1);  // this clears kHasSleepers, and carries into the number of notifications
    must_wake_others_.store(true);
    wake(1);
  }

 private:
  static constexpr uint32_t kHasSleepers = 1;

#ifdef EVENT_COUNT_USES_FUTEX
  void sleep_while_state_is(uint32_t state) { syscall(SYS_futex, &state_, FUTEX_WAIT_PRIVATE, state, nullptr); }
  void wake(int num_threads) { syscall(SYS_futex, &state_, FUTEX_WAKE_PRIVATE, num_threads); }
#else
  void sleep_while_state_is(uint32_t state) {
    std::unique_lock lock(mutex_);
    if (state_.load() == state) state_changed_.wait(lock);
  }

  void wake(int num_threads) {
    std::lock_guard lock(mutex_);
    num_threads == 1 ? state_changed_.notify_one() : state_changed_.notify_all();
  }

  std::mutex mutex_;
  std::condition_variable state_changed_;
#endif

  std::atomic<uint32_t> state_{0};  // twice the number of notifications, plus kHasSleepers
  std::atomic<bool> must_wake_others_{false};
};
