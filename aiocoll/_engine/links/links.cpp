#include "links/links.h"

#include <algorithm>

namespace aiocoll {

void Links::add_tcp(int peer, Fd socket) { tcp_[peer] = std::make_unique<TcpLink>(std::move(socket), pool_); }

void Links::add_shm(int peer, const SharedFile& own, size_t own_slot, const SharedFile& theirs, size_t their_slot,
                    pid_t pid) {
  shm_[peer] = std::make_unique<ShmLink>(purpose_, own, own_slot, theirs, their_slot, pid);
  if (!outbox_) outbox_.emplace(purpose_, own);
  notice_ = &own.notice(purpose_);
  notice_->address = reinterpret_cast<uintptr_t>(&notice_->address);
}

void Links::close() {
  for (auto& link : tcp_) link.reset();
  for (auto& link : shm_) link.reset();
  pool_.clear();
  outbox_.reset();
  notice_ = nullptr;
}

template <class Call>
auto Links::over_tcp(int peer, Call call) {
  TcpLink& link = *tcp_[peer];
  const uint64_t before = link.moved();
  const auto result = call(link);
  progress_ += link.moved() - before;
  return result;
}

bool Links::send(std::span<const int> peers, const Header& header, const Region& region, bool steady) {
  if (peers.size() == 1 && tcp_[peers[0]]) {
    if (!over_tcp(peers[0], [&](TcpLink& link) { return link.send(header, region); })) return false;
    traffic_.sent_tcp += region.size;
    return true;
  }
  readers_.clear();
  for (int peer : peers) {
    if (!shm_[peer]) throw std::logic_error("a plan publishes to a rank on another host");
    readers_.push_back(shm_[peer].get());
  }
  // With several readers, one copy into the outbox serves them all.
  const bool lend = steady && region.data && region.size >= kSmallestLoan && region.size <= kLargestLoan &&
                    peers.size() == 1 && readers_[0]->borrows();
  if (!outbox_->publish(readers_, header, region, lend)) return false;
  if (lend && std::ranges::find(borrowers_, peers[0]) == borrowers_.end()) borrowers_.push_back(peers[0]);
  ++progress_;
  traffic_.sent_shm += region.size;
  for (int peer : peers) {
    if (shm_[peer]->claim_wake()) wake_(peer);
  }
  return true;
}

bool Links::loans_returned(std::vector<Wait>& waits) {
  std::erase_if(borrowers_, [&](int peer) { return !shm_[peer]->has_unread(); });
  for (int peer : borrowers_) waits.push_back({peer, true});
  return borrowers_.empty();
}

void Links::make_loans_good() {
  for (int peer : borrowers_) {
    if (!outbox_->make_good(*shm_[peer])) continue;
    ++progress_;
    if (shm_[peer]->claim_wake()) wake_(peer);
  }
}

void Links::recall_loans() {
  if (!notice_ || borrowers_.empty()) return;
  notice_->recalled = true;
  // Pairs with the fence in ShmLink::receive: whoever sees a later write to a lent array also sees the recall.
  std::atomic_thread_fence(std::memory_order_release);
}

const Header* Links::peek(int peer, size_t ahead) {
  return shm_[peer] ? shm_[peer]->peek() : over_tcp(peer, [&](TcpLink& link) { return link.peek(ahead); });
}

const char* Links::payload(int peer) {
  return shm_[peer] ? shm_[peer]->payload() : over_tcp(peer, [](TcpLink& link) { return link.payload(); });
}

void Links::release(int peer) {
  ++progress_;
  (shm_[peer] ? traffic_.received_shm : traffic_.received_tcp) += peek(peer, 0)->size;
  if (!shm_[peer]) return tcp_[peer]->release();
  shm_[peer]->release();
  if (shm_[peer]->claim_wake()) wake_(peer);
}

bool Links::receive(int peer, const Region& region) {
  const auto take = [&](auto& link) { return link.receive(region); };
  if (!(shm_[peer] ? take(*shm_[peer]) : over_tcp(peer, take))) {
    if (shm_[peer] && shm_[peer]->claim_wake()) wake_(peer);  // to copy what could not be fetched
    return false;
  }
  release(peer);
  return true;
}

void Links::forget(int peer) {
  if (shm_[peer]) shm_[peer]->forget();
}

std::vector<int> Links::blockers(const std::vector<Wait>& waits) {
  std::vector<int> peers;
  bool outbox_full = false;
  for (const Wait& wait : waits) {
    if (wait.to_send && shm_[wait.peer]) {
      outbox_full = true;
    } else {
      peers.push_back(wait.peer);
    }
  }
  for (size_t peer = 0; outbox_full && peer < shm_.size(); ++peer) {
    if (shm_[peer] && shm_[peer]->has_unread()) peers.push_back(peer);
  }
  std::ranges::sort(peers);
  peers.erase(std::unique(peers.begin(), peers.end()), peers.end());
  return peers;
}

void Links::set_asleep(bool asleep) {
  if (notice_ && (asleep || marked_asleep_)) notice_->asleep = asleep;
  marked_asleep_ = asleep;
}

void Links::watch(const std::vector<Wait>& waits, std::vector<pollfd>& fds) const {
  for (const Wait& wait : waits) {
    // A failed socket is always ready. Why it failed comes over the control channel.
    if (!tcp_[wait.peer] || failed(wait.peer)) continue;
    fds.push_back({tcp_[wait.peer]->fd(), static_cast<short>(wait.to_send ? POLLOUT : POLLIN), 0});
  }
}

}  // namespace aiocoll
