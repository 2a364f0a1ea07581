// A group's links for one purpose: one to each peer, of whatever kind. Guarded by the group's lock.
#pragma once

#include <algorithm>

#include "links/link.h"

namespace aiocoll {

struct Traffic {
  uint64_t sent = 0, received = 0;
};
using TrafficByTransport = std::map<std::string, Traffic>;

class Links {
 public:
  // Takes the transports that are for `purpose`.
  Links(Purpose purpose, size_t size, std::vector<Transports>& transports, TrafficByTransport& traffic, Signals signals)
      : activity_{0, std::move(signals)}, routes_(size) {
    for (auto& [name, by_purpose] : transports) {
      Traffic& counted = traffic[name];
      if (!by_purpose[purpose]) continue;
      Transport& transport = *transports_.emplace_back(std::move(by_purpose[purpose]));
      transport.report_to(activity_);
      for (const auto& [peer, link] : transport.links()) routes_.at(peer) = {link.get(), &transport, &counted};
    }
  }

  void close() {
    routes_.clear();
    transports_.clear();
  }

  // These are as in link.h, but send() also opens, and receive() also releases.
  bool opened(int peer) const { return routes_[peer].opened; }
  void open(int peer) {
    if (!std::exchange(routes_[peer].opened, true)) routes_[peer].link->open();
  }

  void attach(int peer, LinkHandoff handoff) { routes_[peer].link->attach(std::move(handoff)); }

  bool send(std::span<const int> peers, const Header& header, const Region& region, const SendOptions& options = {}) {
    open(peers[0]);
    const auto& [link, transport, traffic, _] = routes_[peers[0]];
    if (!(peers.size() == 1 ? link->send(header, region, options)
                            : transport->multicast(peers, header, region, options))) {
      return false;
    }
    ++activity_.progress;
    traffic->sent += header.size;
    return true;
  }

  const Header* peek(int peer, size_t ahead) { return routes_[peer].link->peek(ahead); }
  const char* payload(int peer) { return routes_[peer].link->payload(); }
  char* write_back(int peer) { return routes_[peer].link->write_back(); }
  bool intact(int peer) { return routes_[peer].link->intact(); }

  bool receive(int peer, const Region& region) {
    if (!routes_[peer].link->receive(region)) return false;
    release(peer);
    return true;
  }

  void release(int peer) {
    ++activity_.progress;
    routes_[peer].traffic->received += peek(peer, 0)->size;
    routes_[peer].link->release();
  }

  bool failed(int peer) const { return routes_[peer].link->failed(); }
  bool tampered_with(int peer) const { return routes_[peer].link->tampered_with(); }
  bool is_blackholed(int peer, Seconds time) const { return routes_[peer].link->is_blackholed(time); }
  bool unconnected(int peer) const { return routes_[peer].link->unconnected(); }
  bool mid_message(int peer) const { return routes_[peer].link->mid_message(); }
  void forget(int peer) { routes_[peer].link->forget(); }

  void watch(const std::vector<Wait>& waits, std::vector<pollfd>& fds) const {
    for (const Wait& wait : waits) routes_[wait.peer].link->watch(wait, fds);
  }

  std::vector<int> blockers(const std::vector<Wait>& waits) {
    std::vector<int> peers;
    for (const Wait& wait : waits) routes_[wait.peer].transport->add_blockers(wait, peers);
    std::ranges::sort(peers);
    peers.erase(std::unique(peers.begin(), peers.end()), peers.end());
    return peers;
  }

  bool loans_returned(std::vector<Wait>& waits) {
    bool all = true;
    for (auto& each : transports_) all &= each->loans_returned(waits);
    return all;
  }

  // clang-format off
  void recall_loans() { for (auto& each : transports_) each->recall_loans(); }
  void set_asleep(bool asleep) { for (auto& each : transports_) each->set_asleep(asleep); }
  // clang-format on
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
