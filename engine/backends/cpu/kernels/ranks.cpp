// Sums and gathers across ranks, through shared memory on one host and through sockets between hosts.
//
// Terms are added in the order of their ranks, so every rank gets the same bits, by either way.
#include <sys/socket.h>

#include <cerrno>

#include "machine.h"

namespace {

constexpr size_t kPiece = 32 << 10;  // floats that a rank offers at once: they stay in the cache

// A rank fills one half while the others may still be reading the other. None can be two rounds behind.
struct alignas(128) Mailbox {
  std::atomic<uint64_t> rounds;
  alignas(128) float halves[2][kPiece];
};
static_assert(std::atomic<uint64_t>::is_always_lock_free, "a lock would not be shared between processes");

// Whoever started the ranks ends them all when one dies, so a wait needs no limit of its own.
void await(const Mailbox& mailbox, uint64_t round) {
  for (int64_t spins = 0; mailbox.rounds.load(std::memory_order_acquire) < round; ++spins) {
    if (spins < 256) relax();
    else if (spins < 20'000) std::this_thread::yield();
    else std::this_thread::sleep_for(std::chrono::microseconds(50));
  }
}

// Offers up to kPiece floats, and calls visit(rank, what that rank offered) for each rank in order.
template <class Visit>
void share(const Peers& peers, const float* own, size_t count, const Visit& visit) {
  Mailbox* mailboxes = static_cast<Mailbox*>(peers.memory);
  const uint64_t round = mailboxes[peers.rank].rounds.load(std::memory_order_relaxed) + 1;
  std::copy_n(own, count, mailboxes[peers.rank].halves[round % 2]);
  mailboxes[peers.rank].rounds.store(round, std::memory_order_release);
  for (int rank = 0; rank < peers.ranks; ++rank) {
    await(mailboxes[rank], round);
    visit(rank, mailboxes[rank].halves[round % 2]);
  }
}

// Python ignores SIGPIPE, so a closed socket gives an error.
template <class Transfer>
void transfer_all(size_t floats, const Transfer& transfer) {
  for (size_t done = 0, bytes = floats * sizeof(float); done < bytes;) {
    ssize_t moved = transfer(done, bytes - done);
    if (moved > 0) done += moved;
    else if (moved == 0 || errno != EINTR) throw PeerLost();
  }
}

void send_to(const Peers& peers, int rank, const float* values, size_t count) {
  auto bytes = reinterpret_cast<const char*>(values);
  transfer_all(count, [&](size_t done, size_t left) { return send(peers.sockets[rank], bytes + done, left, 0); });
}

void receive_from(const Peers& peers, int rank, float* values, size_t count) {
  auto bytes = reinterpret_cast<char*>(values);
  transfer_all(count, [&](size_t done, size_t left) { return recv(peers.sockets[rank], bytes + done, left, 0); });
}

void add_term(int rank, float* __restrict sum, const float* term, size_t count) {
  if (rank == 0) std::copy_n(term, count, sum);
  else for (size_t i = 0; i < count; ++i) sum[i] += term[i];
}

}  // namespace

int64_t engine_shared_bytes(int32_t ranks) { return ranks * int64_t(sizeof(Mailbox)); }

void engine_join(Machine* machine, const Peers* peers) { machine->peers = *peers; }

void run(Machine& machine, const AllReduce& op) {
  const Peers& peers = machine.peers;
  const size_t count = size_t(machine.rows(op.on_logit_rows)) * op.width;
  if (peers.memory) {
    for (size_t first = 0; first < count; first += kPiece) {
      size_t size = std::min(kPiece, count - first);
      share(peers, op.x + first, size, [&](int rank, auto term) { add_term(rank, op.out + first, term, size); });
    }
  } else if (peers.rank > 0) {
    send_to(peers, 0, op.x, count);
    receive_from(peers, 0, op.out, count);
  } else {
    machine.shared.reserve(count * sizeof(float));
    add_term(0, op.out, op.x, count);
    for (int rank = 1; rank < peers.ranks; ++rank) {
      receive_from(peers, rank, machine.shared.as<float>(), count);
      add_term(rank, op.out, machine.shared.as<float>(), count);
    }
    for (int rank = 1; rank < peers.ranks; ++rank) send_to(peers, rank, op.out, count);
  }
}

void run(Machine& machine, const GatherLogits& op) {
  const Peers& peers = machine.peers;
  auto width = [&](int rank) { return size_t(op.starts[rank + 1] - op.starts[rank]); };
  size_t widest = 0;
  for (int rank = 0; rank < peers.ranks; ++rank) widest = std::max(widest, width(rank));
  for (size_t row = 0; row < machine.logit_rows.size(); ++row) {
    const float* own = op.x + row * width(peers.rank);
    float* out = op.out + row * op.starts[peers.ranks];
    if (peers.memory) {
      for (size_t first = 0; first < widest; first += kPiece) {
        auto start = [&](int rank) { return std::min(first, width(rank)); };
        auto size = [&](int rank) { return std::min(kPiece, width(rank) - start(rank)); };
        share(peers, own + start(peers.rank), size(peers.rank), [&](int rank, const float* piece) {
          if (peers.rank == 0) std::copy_n(piece, size(rank), out + op.starts[rank] + start(rank));
        });
      }
    } else if (peers.rank > 0) {
      send_to(peers, 0, own, width(peers.rank));
    } else {
      std::copy_n(own, width(0), out);
      for (int rank = 1; rank < peers.ranks; ++rank) receive_from(peers, rank, out + op.starts[rank], width(rank));
    }
  }
}
