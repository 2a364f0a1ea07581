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
        Signals signals);
  void close();
  // These are as in link.h, but send() also opens, and receive() also releases.
  bool opened(int peer) const { return routes_[peer].opened; }
  void open(int peer);
  void attach(int peer, LinkHandoff handoff) { routes_[peer].link->attach(std::move(handoff)); }

  bool send(std::span<const int> peers, const Header& header, const Region& region, const SendOptions& options = {});

  const Header* peek(int peer, size_t ahead) { return routes_[peer].link->peek(ahead); }
  const char* payload(int peer) { return routes_[peer].link->payload(); }
  char* write_back(int peer) { return routes_[peer].link->write_back(); }
  void take_back(int peer, const Region* into) { routes_[peer].link->take_back(into); }
  bool intact(int peer) { return routes_[peer].link->intact(); }

  bool receive(int peer, const Region& region);
  void release(int peer);
  bool failed(int peer) const { return routes_[peer].link->failed(); }
  bool tampered_with(int peer) const { return routes_[peer].link->tampered_with(); }
  bool is_blackholed(int peer, Seconds time) const { return routes_[peer].link->is_blackholed(time); }
  bool unconnected(int peer) const { return routes_[peer].link->unconnected(); }
  bool mid_message(int peer) const { return routes_[peer].link->mid_message(); }
  void forget(int peer) { routes_[peer].link->forget(); }

  void watch(const std::vector<Wait>& waits, std::vector<pollfd>& fds) const;
  // The peers that can end these waits, sorted.
  std::vector<int> blockers(const std::vector<Wait>& waits);
  // These five are as in Transport, for all of them at once.
  bool loans_returned(std::vector<Wait>& waits);
  void recall_loans();
  bool has_loans() const;
  void set_asleep(bool asleep);
  void flush();
  // Grows whenever any byte moves.
  uint64_t progress() const { return activity_.progress; }

 private:
  struct Route {
    Link* link;
    Transport* transport;
    Traffic* traffic;
    bool opened = false;
  };
  Transport::Activity activity_;
  std::vector<std::unique_ptr<Transport>> transports_;
  std::vector<Route> routes_;  // by peer
};

}  // namespace aiocoll
