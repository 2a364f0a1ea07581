// A group's links for one purpose, one to each peer, of either kind. Guarded by the group's lock.
#pragma once

#include <poll.h>

#include <functional>
#include <optional>

#include "links/shm_link.h"
#include "links/tcp_link.h"

namespace aiocoll {

struct Traffic {
  uint64_t sent_tcp = 0, sent_shm = 0, received_tcp = 0, received_shm = 0;
};

// A link that work is waiting on.
struct Wait {
  int peer;
  bool to_send;
};

class Links {
 public:
  Links(Purpose purpose, size_t size, Traffic& traffic, std::function<void(int)> wake)
      : purpose_(purpose), tcp_(size), shm_(size), traffic_(traffic), wake_(std::move(wake)) {}
  void add_tcp(int peer, Fd socket);
  void add_shm(int peer, const SharedFile& own, size_t own_slot, const SharedFile& theirs, size_t their_slot,
               pid_t pid);
  void close();

  // Several peers must all be on this host. Repeat with the same arguments until it returns true.
  // A `steady` region is one that stays as it is until loans_returned() or recall_loans(), and that the peer will
  // receive() rather than view.
  bool send(std::span<const int> peers, const Header& header, const Region& region, bool steady = false);
  bool loans_returned(std::vector<Wait>& waits);
  void make_loans_good();
  void recall_loans();
  // The next message's header, if it has come. Then either payload() and release(), or receive().
  const Header* peek(int peer, size_t ahead);
  const char* payload(int peer);
  void release(int peer);
  bool receive(int peer, const Region& region);

  // Grows whenever any byte moves.
  uint64_t progress() const { return progress_; }
  bool failed(int peer) const { return tcp_[peer] && tcp_[peer]->failed(); }
  bool mid_message(int peer) const { return tcp_[peer] && tcp_[peer]->mid_message(); }
  void forget(int peer);
  // Who can end these waits: a full outbox is the doing of any reader that is behind.
  std::vector<int> blockers(const std::vector<Wait>& waits);
  void set_asleep(bool asleep);
  void watch(const std::vector<Wait>& waits, std::vector<pollfd>& fds) const;

 private:
  template <class Call>
  auto over_tcp(int peer, Call call);

  const Purpose purpose_;
  std::vector<Bytes> pool_;
  std::vector<std::unique_ptr<TcpLink>> tcp_;
  std::vector<std::unique_ptr<ShmLink>> shm_;
  std::optional<Outbox> outbox_;
  std::vector<ShmLink*> readers_;
  std::vector<int> borrowers_;
  Notice* notice_ = nullptr;
  bool marked_asleep_ = false;
  uint64_t progress_ = 0;
  Traffic& traffic_;
  const std::function<void(int)> wake_;
};

}  // namespace aiocoll
