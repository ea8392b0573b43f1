// Scenarios for kernels/thread_pool.h. test_thread_pool.py builds this file, and names one scenario in each run.
//
// Tasks use plain memory wherever they can, so that ThreadSanitizer reports any synchronisation that the pool lacks.
#include <signal.h>

#include <cstdio>
#include <cstdlib>
#include <filesystem>
#include <fstream>
#include <map>
#include <set>
#include <string>

#include "thread_pool.h"

#define CHECK(condition) \
  if (!(condition)) std::fprintf(stderr, "line %d: %s is false\n", __LINE__, #condition), std::_Exit(1)

namespace {

using namespace std::chrono_literals;

// The threads on each node: one node, two sockets, uneven nodes, and more nodes than a group steals from.
const std::vector<std::vector<int>> kLayouts = {{64}, {32, 32}, {1, 43, 20}, {8, 8, 8, 8, 8, 8, 8, 8}};

std::vector<ThreadPool::Node> unbound_nodes(const std::vector<int>& layout) {
  std::vector<ThreadPool::Node> nodes;
  for (int num_threads : layout) nodes.push_back({num_threads, {}, -1});
  return nodes;
}

// Waits for a condition. If it never comes true, the Python test's timeout ends the process.
template <class Condition>
void wait_until(const Condition& condition) {
  while (!condition()) std::this_thread::sleep_for(200us);
}

// Waits until Linux reports that all threads but the calling one sleep.
void wait_until_workers_sleep() {
  wait_until([] {
    int num_awake = 0;
    for (const auto& task : std::filesystem::directory_iterator("/proc/self/task")) {
      std::string id, name, state;
      std::ifstream(task.path() / "stat") >> id >> name >> state;
      num_awake += state != "S";
    }
    return num_awake == 1;
  });
}

void check_one_loop(ThreadPool& pool, int num_tasks) {
  std::vector<int> runs_of_task(num_tasks), runs_on_thread(pool.size());
  pool.parallel_for(num_tasks, [&](int task, int thread) {
    ++runs_of_task.at(task);
    ++runs_on_thread.at(thread);
    if (task % 16 == 0) std::this_thread::yield();  // lets other threads take part, even with few cores
  });
  CHECK(std::count(runs_of_task.begin(), runs_of_task.end(), 1) == num_tasks);
}

// Runs a loop in which no task ends until every thread has begun one. Returns each thread's first task.
std::vector<int> first_task_of_each_thread(ThreadPool& pool, int num_tasks) {
  std::vector<int> first_tasks(pool.size(), -1);
  std::atomic<int> num_arrived{0};
  pool.parallel_for(num_tasks, [&](int task, int thread) {
    if (first_tasks[thread] >= 0) return;
    first_tasks[thread] = task;
    ++num_arrived;
    wait_until([&] { return num_arrived == pool.size(); });
  });
  return first_tasks;
}

void every_task_runs_once() {
  for (const auto& layout : kLayouts) {
    ThreadPool pool(unbound_nodes(layout));
    for (int round = 0; round < 25; ++round) {
      for (int num_tasks : {0, 1, 2, 7, 63, 64, 65, 1000}) check_one_loop(pool, num_tasks);
    }
  }
}

void all_sleeping_workers_wake_and_start_on_their_own_share() {
  for (const auto& layout : kLayouts) {
    ThreadPool pool(unbound_nodes(layout));
    for (int round = 0; round < 3; ++round) {
      wait_until_workers_sleep();
      const std::vector<int> first_tasks = first_task_of_each_thread(pool, 10 * pool.size());
      for (int thread = 0; thread < pool.size(); ++thread) CHECK(first_tasks[thread] == 10 * thread);
    }
  }
}

void loops_may_start_while_workers_fall_asleep() {
  ThreadPool pool(unbound_nodes({32, 32}));
  for (int round = 0; round < 150; ++round) {
    std::this_thread::sleep_for(round * 20us);
    check_one_loop(pool, 100);
  }
}

std::atomic<int> num_frozen{0};
std::atomic<bool> may_thaw{false};

// A signal handler holds each worker, as a scheduler with no core for it would.
void the_caller_finishes_a_loop_if_no_worker_gets_to_run() {
  ThreadPool pool(unbound_nodes({32, 32}));
  std::vector<pthread_t> handles(pool.size());
  std::atomic<int> num_known{0};
  pool.parallel_for(pool.size(), [&](int, int thread) {
    handles[thread] = pthread_self();
    ++num_known;
    wait_until([&] { return num_known == pool.size(); });
  });
  wait_until_workers_sleep();
  signal(SIGUSR1, [](int) {
    ++num_frozen;
    wait_until([] { return may_thaw.load(); });
  });
  for (int thread = 1; thread < pool.size(); ++thread) pthread_kill(handles[thread], SIGUSR1);
  wait_until([&] { return num_frozen == pool.size() - 1; });
  int num_done = 0;
  pool.parallel_for(1000, [&](int, int thread) { num_done += thread == 0; });
  CHECK(num_done == 1000);
  may_thaw = true;
}

// All threads but one are held in their first task, so the order in which the free one steals can be observed.
void a_worker_steals_within_its_node_first() {
  constexpr int kThreads = 64, kTasksPerThread = 3, kFreeThread = 41;  // the free thread is on the second node
  ThreadPool pool(unbound_nodes({32, 32}));
  wait_until_workers_sleep();
  // Each thread has claimed one task. The free thread can reach its node's four groups, and one group of the other.
  constexpr size_t kLocalTasks = 32 * (kTasksPerThread - 1), kRemoteTasks = 8 * (kTasksPerThread - 1);
  std::vector<int> nodes_of_tasks;
  std::atomic<int> num_arrived{0};
  std::atomic<bool> is_released{false};
  std::vector<int> has_arrived(kThreads);
  pool.parallel_for(kThreads * kTasksPerThread, [&](int task, int thread) {
    if (!has_arrived[thread]++) {
      ++num_arrived;
      wait_until([&] { return thread == kFreeThread ? num_arrived == kThreads : is_released.load(); });
    } else if (thread == kFreeThread && !is_released) {
      nodes_of_tasks.push_back(task / (32 * kTasksPerThread));
      is_released = nodes_of_tasks.size() == kLocalTasks + kRemoteTasks;
    }
  });
  std::vector<int> expected(kLocalTasks, 1);
  expected.resize(kLocalTasks + kRemoteTasks, 0);
  CHECK(nodes_of_tasks == expected);
}

void the_pool_stops_whatever_its_workers_are_doing() {
  for (int round = 0; round < 24; ++round) {
    ThreadPool pool(unbound_nodes(kLayouts[round % kLayouts.size()]));
    if (round % 3 > 0) check_one_loop(pool, 200);
    if (round % 3 > 1) std::this_thread::sleep_for(round * 400us);
  }
  ThreadPool pool(unbound_nodes({64}));
  wait_until_workers_sleep();
}

void a_grid_gives_each_node_the_same_columns_in_every_row() {
  for (const auto& layout : kLayouts) {
    ThreadPool pool(unbound_nodes(layout));
    for (int num_columns : {1, 3, 64, 101}) {
      constexpr int kRows = 5;
      std::set<std::pair<int, int>> cells;
      for (int node = 0; node < int(layout.size()); ++node) {
        const int first = pool.node_share_start(node, num_columns), end = pool.node_share_start(node + 1, num_columns);
        for (int task = first * kRows; task < end * kRows; ++task) {
          const auto [row, column] = pool.grid_cell(task, kRows, num_columns);
          CHECK(0 <= row && row < kRows && first <= column && column < end);
          CHECK(layout.size() > 1 || task == row * num_columns + column);
          cells.insert({row, column});
        }
      }
      CHECK(int(cells.size()) == kRows * num_columns);
    }
  }
}

void only_loops_with_too_few_tasks_are_cut_finer() {
  ThreadPool large(unbound_nodes({64})), small(unbound_nodes({2})), single(unbound_nodes({1}));
  CHECK(large.parts_per_task(36, 100) == 8);
  CHECK(large.parts_per_task(36, 5) == 5);
  CHECK(large.parts_per_task(256, 100) == 1);
  CHECK(small.parts_per_task(36, 100) == 1);
  CHECK(single.parts_per_task(1, 100) == 1);
}

}  // namespace

#define SCENARIO(name) {#name, name}

int main(int, char** arguments) {
  const std::map<std::string, void (*)()> scenarios = {
      SCENARIO(every_task_runs_once),
      SCENARIO(all_sleeping_workers_wake_and_start_on_their_own_share),
      SCENARIO(loops_may_start_while_workers_fall_asleep),
      SCENARIO(the_caller_finishes_a_loop_if_no_worker_gets_to_run),
      SCENARIO(a_worker_steals_within_its_node_first),
      SCENARIO(the_pool_stops_whatever_its_workers_are_doing),
      SCENARIO(a_grid_gives_each_node_the_same_columns_in_every_row),
      SCENARIO(only_loops_with_too_few_tasks_are_cut_finer),
  };
  scenarios.at(arguments[1])();
}
