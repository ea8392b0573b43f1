// A work-stealing thread pool for parallel loops that last a few microseconds.
//
// parallel_for gives each thread a queue, which is one consecutive range of the task indices. A thread takes tasks from
// the front of its own queue, which keeps its memory reads sequential, and then steals from the back of the others.
// The loop ends when all tasks are done, with no barrier, so a sleeping or descheduled thread delays nobody.
//
// The threads of a NUMA node have consecutive numbers, so the node gets the same consecutive share of every loop.
// Each node's threads are divided into groups of up to eight. A group has its own counter of unfinished tasks and its
// own place to sleep, and steals from only a few other groups. So a worker's cost for a loop does not grow with the
// size of the pool.
#pragma once

#include <algorithm>
#include <atomic>
#include <chrono>
#include <deque>
#include <thread>
#include <vector>

#include "event_count.h"
#include "numa.h"
#include "simd.h"

class ThreadPool {
 public:
  // The threads that run on one NUMA node.
  struct Node {
    int num_threads;
    std::vector<int> cpus;  // the CPUs that the threads are bound to, or none to leave them unbound
    int id;                 // the operating system's number for the node, or -1 if the threads are not tied to one
  };

  // The position of a task in a loop over the rows and the columns of a grid.
  struct GridCell {
    int row, column;
  };

  explicit ThreadPool(std::vector<Node> nodes) : nodes_(std::move(nodes)) {
    form_groups();
    choose_victims();
    queues_ = std::vector<Queue>(groups_.back().end_thread);
    try {
      for (Group& group : groups_) {
        for (int thread = std::max(group.first_thread, 1); thread < group.end_thread; ++thread) {
          workers_.emplace_back([this, &group, thread] { worker_loop(group, thread); });
        }
      }
    } catch (...) {
      stop();
      throw;
    }
  }

  ~ThreadPool() { stop(); }

  int size() const { return int(queues_.size()); }
  const std::vector<Node>& nodes() const { return nodes_; }

  // Keeps the calling thread on the node of thread 0, for as long as the result lives.
  numa::ScopedAffinity bind_caller() const { return numa::ScopedAffinity(nodes_[0].cpus); }

  // Calls task(index, thread) for each index below `num_tasks`. The caller takes part as thread 0.
  template <class Task>
  void parallel_for(int num_tasks, const Task& task) {
    if (num_tasks <= 1 || size() == 1) {
      for (int index = 0; index < num_tasks; ++index) task(index, 0);
      return;
    }
    run_loop(num_tasks, &task, [](const void* erased_task, TaskRange range, int thread) {
      for (uint32_t i = range.begin; i < range.end; ++i) (*static_cast<const Task*>(erased_task))(int(i), thread);
    });
  }

  // Returns where the share of nodes()[node] starts among `count` items. The next node's start is where it ends.
  int64_t node_share_start(int node, int64_t count) const {
    int first_thread = 0;
    for (int earlier = 0; earlier < node; ++earlier) first_thread += nodes_[earlier].num_threads;
    return share_start(first_thread, count);
  }

  // Returns into how many parts, up to `max_parts`, each of `num_tasks` tasks should be cut to keep all threads busy.
  int parts_per_task(int num_tasks, int max_parts) const {
    if (size() == 1 || num_tasks < 1) return 1;
    const int wanted_parts = (kTasksPerThreadForBalance * size() + num_tasks - 1) / num_tasks;
    return std::max(std::min(wanted_parts, max_parts), 1);
  }

  // Maps the tasks of a loop over a grid to its cells, so that each node gets its share of the columns in every row.
  // If a column is a strip of weights, each node then reads its own memory. With one node, the order is row by row.
  GridCell grid_cell(int task, int num_rows, int num_columns) const {
    int first_column = 0, end_column = num_columns;
    for (int node = 1; node < int(nodes_.size()); ++node) {
      const int boundary = int(node_share_start(node, num_columns));
      if (task >= boundary * num_rows) first_column = boundary;
      else end_column = std::min(end_column, boundary);
    }
    const int task_in_node = task - first_column * num_rows, width = end_column - first_column;
    return {task_in_node / width, first_column + task_in_node % width};
  }

 private:
  struct alignas(8) TaskRange {
    uint32_t begin, end;
  };
  using RunRange = void (*)(const void* task, TaskRange range, int thread);

  // All that a thread needs to start is in one cache line, because a line can take 250 ns to come from another core.
  struct alignas(128) Queue {
    std::atomic<TaskRange> range{TaskRange{0, 0}};
    const void* task = nullptr;
    RunRange run_range = nullptr;
  };

  // Consecutive threads of one node. The counters have a cache line to themselves, since every loop writes them.
  struct Group {
    Group(int node, int first_thread, int end_thread)
        : node(node), first_thread(first_thread), end_thread(end_thread) {}

    // A thread lowers `num_unfinished` only after it has seen all of the group's queues empty. So one load can tell a
    // thief that scanning them is pointless. The answer can be wrong while the queues are being filled.
    bool may_have_unclaimed_tasks() const {
      const int unfinished = num_unfinished.load(std::memory_order_relaxed);
      return unfinished > 0 && unfinished == num_tasks.load(std::memory_order_relaxed);
    }

    const int node, first_thread, end_thread;
    std::vector<Group*> victims;  // the other groups that this one steals from, in order
    EventCount wake_up;
    alignas(128) std::atomic<int> num_unfinished{0};  // of the tasks that were put in this group's queues
    std::atomic<int> num_tasks{0};
  };

  // These three are estimates.
  static constexpr int kMaxGroupSize = 8;
  static constexpr int kMaxVictimsOnSameNode = 3;
  static constexpr int kTasksPerThreadForBalance = 4;

  // A waiting thread spins, then yields between polls, and finally sleeps. Both limits are estimates that trade wake-up
  // latency against CPU time. The second is meant to outlast Python's work between two steps.
  static constexpr int kSpinsBeforeYield = 1024;
  static constexpr std::chrono::milliseconds kIdleTimeBeforeSleep{1};

  static void back_off(int spins) { spins < kSpinsBeforeYield ? simd::cpu_relax() : std::this_thread::yield(); }

  // Divides each node's threads into groups of nearly equal size.
  void form_groups() {
    int first_thread = 0;
    for (int node = 0; node < int(nodes_.size()); ++node) {
      const int num_threads = nodes_[node].num_threads;
      const int num_groups = (num_threads + kMaxGroupSize - 1) / kMaxGroupSize;
      auto group_start = [&](int index) { return first_thread + index * num_threads / num_groups; };
      for (int i = 0; i < num_groups; ++i) groups_.emplace_back(node, group_start(i), group_start(i + 1));
      first_thread += num_threads;
    }
  }

  // A group steals from the next few groups of its node, and only then from one group of the next node.
  void choose_victims() {
    std::vector<std::vector<Group*>> groups_by_node(nodes_.size());
    for (Group& group : groups_) groups_by_node[group.node].push_back(&group);
    for (size_t node = 0; node < nodes_.size(); ++node) {
      const std::vector<Group*>& local = groups_by_node[node];
      const std::vector<Group*>& remote = groups_by_node[(node + 1) % nodes_.size()];
      const size_t num_local_victims = std::min<size_t>(local.size() - 1, kMaxVictimsOnSameNode);
      for (size_t i = 0; i < local.size(); ++i) {
        std::vector<Group*>& victims = local[i]->victims;
        for (size_t step = 1; step <= num_local_victims; ++step) victims.push_back(local[(i + step) % local.size()]);
        if (nodes_.size() > 1) victims.push_back(remote[i % remote.size()]);
      }
    }
  }

  int64_t share_start(int thread, int64_t count) const { return (thread * count + size() - 1) / size(); }

  void run_loop(int num_tasks, const void* task, RunRange run_range) {
    // The caller's own queue is filled last, so that the other threads can start sooner.
    for (auto group = groups_.rbegin(); group != groups_.rend(); ++group) {
      fill_queues(*group, num_tasks, task, run_range);
    }
    for (Group& group : groups_) {
      if (group.may_have_unclaimed_tasks()) group.wake_up.notify_all();
    }
    drain_queues(groups_[0], 0);
    for (size_t i = 1; i < groups_.size(); ++i) {
      if (groups_[i].may_have_unclaimed_tasks()) drain_queues(groups_[i], 0);
    }
    for (Group& group : groups_) wait_until_finished(group);
  }

  void fill_queues(Group& group, int num_tasks, const void* task, RunRange run_range) {
    uint32_t end = uint32_t(share_start(group.end_thread, num_tasks));
    const int num_group_tasks = int(end - share_start(group.first_thread, num_tasks));
    group.num_tasks.store(num_group_tasks, std::memory_order_relaxed);
    group.num_unfinished.store(num_group_tasks, std::memory_order_relaxed);
    for (int thread = group.end_thread - 1; thread >= group.first_thread; --thread) {
      const uint32_t begin = uint32_t(share_start(thread, num_tasks));
      if (begin == end) continue;
      Queue& queue = queues_[thread];
      queue.task = task;
      queue.run_range = run_range;
      // Release stores let the cache misses of many queues overlap. The last store, to queue 0, waits for all of them
      // before the caller looks for sleepers. If a CPU still let a sleeper be missed, it would only sit out one loop.
      if (thread > 0) queue.range.store({begin, end}, std::memory_order_release);
      else queue.range.store({begin, end});
      end = begin;
    }
  }

  // If the wait gets long, the caller scans the group's queues itself, so that no loop depends on a worker waking up.
  void wait_until_finished(Group& group) {
    for (int spins = 0; group.num_unfinished.load(std::memory_order_acquire) > 0; ++spins) {
      if (spins == kSpinsBeforeYield) drain_queues(group, 0);
      back_off(spins);
    }
  }

  // Claims a third of the tasks that are left in a queue. Claiming one at a time would be slow, because each
  // compare-and-swap waits for all of the thread's earlier writes.
  static TaskRange claim(Queue& queue, bool from_front) {
    TaskRange range = queue.range.load(std::memory_order_relaxed);
    while (range.begin < range.end) {
      uint32_t num_claimed = (range.end - range.begin + 2) / 3;
      uint32_t split = from_front ? range.begin + num_claimed : range.end - num_claimed;
      TaskRange front{range.begin, split}, back{split, range.end};
      if (queue.range.compare_exchange_weak(range, from_front ? back : front)) return from_front ? front : back;
    }
    return {0, 0};
  }

  // Runs tasks until the group's queues have none left. `Queue::task` needs no lock: it is read only after a successful
  // claim, and its loop cannot end until the claimed tasks have been subtracted from `num_unfinished`.
  void drain_queues(Group& group, int thread) {
    const int group_size = group.end_thread - group.first_thread;
    // A member of the group starts at its own queue. Thieves start at different queues, so that they seldom collide.
    int owner = group.first_thread + (thread + size() - group.first_thread) % size() % group_size;
    int num_done = 0;
    for (int visited = 0; visited < group_size; ++visited) {
      Queue& queue = queues_[owner];
      while (true) {
        TaskRange range = claim(queue, owner == thread);
        if (range.begin >= range.end) break;
        queue.run_range(queue.task, range, thread);
        num_done += range.end - range.begin;
      }
      if (++owner == group.end_thread) owner = group.first_thread;
    }
    if (num_done) group.num_unfinished.fetch_sub(num_done, std::memory_order_release);
  }

  void worker_loop(Group& group, int thread) {
    [[maybe_unused]] const numa::ScopedAffinity affinity(nodes_[group.node].cpus);
    while (!stopping_.load()) {
      wait_for_work(group, thread);
      drain_queues(group, thread);
      for (Group* victim : group.victims) {
        if (victim->may_have_unclaimed_tasks()) drain_queues(*victim, thread);
      }
    }
  }

  void wait_for_work(Group& group, int thread) {
    auto is_needed = [&] {
      const TaskRange range = queues_[thread].range.load();
      return range.begin < range.end || stopping_.load();
    };
    std::chrono::steady_clock::time_point sleep_at;
    for (int spins = 0; !is_needed(); ++spins) {
      back_off(spins);
      if (spins == kSpinsBeforeYield) sleep_at = std::chrono::steady_clock::now() + kIdleTimeBeforeSleep;
      if (spins > kSpinsBeforeYield && std::chrono::steady_clock::now() > sleep_at) {
        return group.wake_up.wait_unless(is_needed);
      }
    }
  }

  void stop() {
    stopping_.store(true);
    for (Group& group : groups_) group.wake_up.notify_all();
    for (std::thread& worker : workers_) worker.join();
  }

  // Spinning workers read these fields, so they must not share a cache line with anything that a step writes.
  alignas(128) const std::vector<Node> nodes_;
  std::deque<Group> groups_;  // a vector would have to move its elements, and atomics cannot be moved
  std::vector<Queue> queues_;
  std::vector<std::thread> workers_;
  std::atomic<bool> stopping_{false};
};
