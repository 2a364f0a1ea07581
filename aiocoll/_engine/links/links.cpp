#include "links/links.h"

#include <algorithm>

namespace aiocoll {

Links::Links(Purpose purpose, size_t size, std::vector<Transports>& transports, TrafficByTransport& traffic,
             Signals signals)
    : activity_{0, std::move(signals)}, routes_(size) {
  for (auto& [name, by_purpose] : transports) {
    Traffic& counted = traffic[name];
    if (!by_purpose[purpose]) continue;
    Transport& transport = *transports_.emplace_back(std::move(by_purpose[purpose]));
    transport.report_to(activity_);
    for (const auto& [peer, link] : transport.links()) routes_.at(peer) = {link.get(), &transport, &counted};
  }
}

void Links::close() {
  routes_.clear();
  transports_.clear();
}

void Links::open(int peer) {
  if (!std::exchange(routes_[peer].opened, true)) routes_[peer].link->open();
}

bool Links::send(std::span<const int> peers, const Header& header, const Region& region, const SendOptions& options) {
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

bool Links::receive(int peer, const Region& region) {
  if (!routes_[peer].link->receive(region)) return false;
  release(peer);
  return true;
}

void Links::release(int peer) {
  ++activity_.progress;
  routes_[peer].traffic->received += peek(peer, 0)->size;
  routes_[peer].link->release();
}

void Links::watch(const std::vector<Wait>& waits, std::vector<pollfd>& fds) const {
  for (const Wait& wait : waits) routes_[wait.peer].link->watch(wait, fds);
}

std::vector<int> Links::blockers(const std::vector<Wait>& waits) {
  std::vector<int> peers;
  for (const Wait& wait : waits) routes_[wait.peer].transport->add_blockers(wait, peers);
  std::ranges::sort(peers);
  peers.erase(std::unique(peers.begin(), peers.end()), peers.end());
  return peers;
}

bool Links::loans_returned(std::vector<Wait>& waits) {
  bool all = true;
  for (auto& each : transports_) all &= each->loans_returned(waits);
  return all;
}

void Links::recall_loans() {
  for (auto& each : transports_) each->recall_loans();
}

bool Links::has_loans() const { return std::ranges::any_of(transports_, &Transport::has_loans); }

void Links::flush() {
  for (auto& each : transports_) each->flush();
}

void Links::set_asleep(bool asleep) {
  for (auto& each : transports_) each->set_asleep(asleep);
}

}  // namespace aiocoll
