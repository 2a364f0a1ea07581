// A group's links for one purpose: one to each peer, of whatever kind. Guarded by the group's lock.
#pragma once

#include "links/link.h"

namespace aiocoll {

struct Traffic {
  uint64_t sent = 0, received = 0;
};
using TrafficByTransport = std::map<std::string, Traffic>;

class Links {
 public:
  // Takes the transports that are for `purpose`.
  Links(Purpose purpose, size_t size, std::vector<Transports>& transports, TrafficByTransport& traffic,
        std::function<void(int)> wake);
  void close();

  // These are as in link.h, but receive() also releases.
  bool send(std::span<const int> peers, const Header& header, const Region& region, bool steady = false);
  const Header* peek(int peer, size_t ahead) { return routes_[peer].link->peek(ahead); }
  const char* payload(int peer) { return routes_[peer].link->payload(); }
  bool receive(int peer, const Region& region);
  void release(int peer);
  bool failed(int peer) const { return routes_[peer].link->failed(); }
  bool mid_message(int peer) const { return routes_[peer].link->mid_message(); }
  void forget(int peer) { routes_[peer].link->forget(); }
  void watch(const std::vector<Wait>& waits, std::vector<pollfd>& fds) const;
  std::vector<int> blockers(const std::vector<Wait>& waits);
  bool loans_returned(std::vector<Wait>& waits);
  // clang-format off
  void make_loans_good() { for (auto& each : transports_) each->make_loans_good(); }
  void recall_loans() { for (auto& each : transports_) each->recall_loans(); }
  void set_asleep(bool asleep) { for (auto& each : transports_) each->set_asleep(asleep); }
  // clang-format on
  uint64_t progress() const { return activity_.progress; }

 private:
  struct Route {
    Link* link;
    Transport* transport;
    Traffic* traffic;
  };
  Transport::Activity activity_;
  std::vector<std::unique_ptr<Transport>> transports_;
  std::vector<Route> routes_;  // by peer
};

}  // namespace aiocoll
