// All-reduce and gather across tensor-parallel ranks.
//
// On one host, the ranks map an array with one Mailbox for each rank, and move data in rounds of up to kRoundFloats:
// each rank publishes its data in its own mailbox, and then reads all mailboxes. Across hosts, every rank sends its
// data over TCP to rank 0, which sends back the sum of an all-reduce.
//
// Either way, terms are added in rank order, so that every rank gets the same bits.
#include <sys/socket.h>

#include <cerrno>

#include "context.h"

namespace {

// All three are estimates. A round's data should stay in the CPU's cache, and the limits on spinning trade latency
// against CPU time.
constexpr size_t kRoundFloats = 32 << 10;
constexpr int64_t kSpinsBeforeYield = 256, kSpinsBeforeSleep = 20'000;

// A rank fills one buffer while the others may still be reading the other one. Two buffers are enough, because a rank
// cannot finish a round until all ranks have started it.
struct alignas(128) Mailbox {
  std::atomic<uint64_t> last_round;
  alignas(128) float buffers[2][kRoundFloats];
};
static_assert(std::atomic<uint64_t>::is_always_lock_free, "a lock would not be shared between processes");

// This needs no timeout, because the process that started the ranks ends all of them when one dies.
void wait_for_round(const Mailbox& mailbox, uint64_t round) {
  for (int64_t spins = 0; mailbox.last_round.load(std::memory_order_acquire) < round; ++spins) {
    if (spins < kSpinsBeforeYield) cpu_relax();
    else if (spins < kSpinsBeforeSleep) std::this_thread::yield();
    else std::this_thread::sleep_for(std::chrono::microseconds(50));
  }
}

// Publishes up to kRoundFloats values, and calls visit(rank, that rank's values) for each rank in order.
template <class Visit>
void exchange_round(const Communicator& comm, const float* values, size_t count, const Visit& visit) {
  Mailbox* mailboxes = static_cast<Mailbox*>(comm.shared_memory);
  const uint64_t round = mailboxes[comm.rank].last_round.load(std::memory_order_relaxed) + 1;
  std::copy_n(values, count, mailboxes[comm.rank].buffers[round % 2]);
  mailboxes[comm.rank].last_round.store(round, std::memory_order_release);
  for (int rank = 0; rank < comm.world_size; ++rank) {
    wait_for_round(mailboxes[rank], round);
    visit(rank, mailboxes[rank].buffers[round % 2]);
  }
}

// Repeats transfer(bytes done, bytes left) until all is moved. Python ignores SIGPIPE, so a closed socket is an error.
template <class Transfer>
void transfer_all(size_t num_floats, const Transfer& transfer) {
  for (size_t done = 0, bytes = num_floats * sizeof(float); done < bytes;) {
    ssize_t moved = transfer(done, bytes - done);
    if (moved > 0) done += moved;
    else if (moved == 0 || errno != EINTR) throw ConnectionLost();
  }
}

void send_to(const Communicator& comm, int rank, const float* values, size_t count) {
  auto bytes = reinterpret_cast<const char*>(values);
  transfer_all(count, [&](size_t done, size_t left) { return send(comm.sockets[rank], bytes + done, left, 0); });
}

void receive_from(const Communicator& comm, int rank, float* values, size_t count) {
  auto bytes = reinterpret_cast<char*>(values);
  transfer_all(count, [&](size_t done, size_t left) { return recv(comm.sockets[rank], bytes + done, left, 0); });
}

// Adds one rank's term to the sum. Rank 0's term initialises the sum.
void add_term(int rank, float* __restrict sum, const float* term, size_t count) {
  if (rank == 0) {
    std::copy_n(term, count, sum);
  } else {
    for (size_t i = 0; i < count; ++i) sum[i] += term[i];
  }
}

}  // namespace

int64_t engine_shared_memory_bytes(int32_t world_size) { return world_size * int64_t(sizeof(Mailbox)); }

void engine_set_communicator(Context* context, const Communicator* communicator) {
  context->communicator = *communicator;
}

void run(Context& context, const AllReduce& op) {
  const Communicator& comm = context.communicator;
  const size_t count = size_t(context.num_rows(op.on_logit_rows)) * op.width;
  if (comm.shared_memory) {
    for (size_t first = 0; first < count; first += kRoundFloats) {
      size_t size = std::min(kRoundFloats, count - first);
      auto add = [&](int rank, const float* term) { add_term(rank, op.out + first, term, size); };
      exchange_round(comm, op.x + first, size, add);
    }
  } else if (comm.rank > 0) {
    send_to(comm, 0, op.x, count);
    receive_from(comm, 0, op.out, count);
  } else {
    context.shared_scratch.reserve(count * sizeof(float));
    add_term(0, op.out, op.x, count);
    for (int rank = 1; rank < comm.world_size; ++rank) {
      receive_from(comm, rank, context.shared_scratch.as<float>(), count);
      add_term(rank, op.out, context.shared_scratch.as<float>(), count);
    }
    for (int rank = 1; rank < comm.world_size; ++rank) send_to(comm, rank, op.out, count);
  }
}

void run(Context& context, const GatherLogits& op) {
  const Communicator& comm = context.communicator;
  auto width = [&](int rank) { return size_t(op.shard_starts[rank + 1] - op.shard_starts[rank]); };
  size_t max_width = 0;
  for (int rank = 0; rank < comm.world_size; ++rank) max_width = std::max(max_width, width(rank));
  for (size_t row = 0; row < context.logit_rows.size(); ++row) {
    const float* shard = op.x + row * width(comm.rank);
    float* out = op.out + row * op.shard_starts[comm.world_size];
    if (comm.shared_memory) {
      // Every rank takes part in every round, even after its own shard has run out.
      for (size_t first = 0; first < max_width; first += kRoundFloats) {
        auto start = [&](int rank) { return std::min(first, width(rank)); };
        auto size = [&](int rank) { return std::min(kRoundFloats, width(rank) - start(rank)); };
        exchange_round(comm, shard + start(comm.rank), size(comm.rank), [&](int rank, const float* values) {
          if (comm.rank == 0) std::copy_n(values, size(rank), out + op.shard_starts[rank] + start(rank));
        });
      }
    } else if (comm.rank > 0) {
      send_to(comm, 0, shard, width(comm.rank));
    } else {
      std::copy_n(shard, width(0), out);
      for (int rank = 1; rank < comm.world_size; ++rank) {
        receive_from(comm, rank, out + op.shard_starts[rank], width(rank));
      }
    }
  }
}
