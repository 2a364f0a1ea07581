// A group's share of the control channels, and the last that it heard from each peer.
#pragma once

#include <algorithm>
#include <unordered_map>

#include "control/channel.h"
#include "links/link.h"

namespace aiocoll {

class Peers {
 public:
  // `key` names the group on the wire. `channels` has an empty place for this rank.
  Peers(uint64_t key, int rank, const std::vector<std::shared_ptr<Channel>>& channels)
      : rank(rank), size(channels.size()), key_(key), peers_(size) {
    for (int peer = 0; peer < size; ++peer) {
      if (peer == rank) continue;
      peers_[peer].channel = channels[peer];
      peers_[peer].talking = true;
      ranks_[channels[peer].get()] = peer;
    }
  }

  // -1 if that process is not in the group.
  int rank_of(const Channel& channel) const {
    const auto found = ranks_.find(&channel);
    return found == ranks_.end() ? -1 : found->second;
  }

  // Null for this rank, and once the group has closed.
  const std::shared_ptr<Channel>& channel(int peer) const { return peers_.at(peer).channel; }

  // Nothing more passes between the two in this group.
  void hang_up(int peer) { peers_[peer].talking = false; }
  bool talking(int peer) const { return peers_[peer].talking; }
  bool may_yet_hang_up() const {
    return std::ranges::any_of(peers_,
                               [](auto& peer) { return peer.talking && peer.channel->contact() < Contact::kSilent; });
  }

  // A channel closes when its last group has let go of it.
  void close() {
    ranks_.clear();
    for (int peer = 0; peer < size; ++peer) {
      peers_[peer].status.silence = status(peer).silence;
      peers_[peer].channel = nullptr;
      hang_up(peer);
    }
  }

  // This rank has said goodbye, and from now on only waits for the peers to hang up.
  void leave() { leaving_ = true; }
  bool leaving() const { return leaving_; }

  void post(int peer, Frame kind, std::string_view body = {}, bool flush = true) {
    if (talking(peer)) channel(peer)->post(key_, kind, body, flush);
  }

  void tell_all(Frame kind, std::string_view body, bool flush = true) {
    for (int peer = 0; peer < size; ++peer) post(peer, kind, body, flush);
  }

  Signals signals(Purpose purpose) {
    const auto introduce = [this, purpose](int peer, uint8_t strand, std::shared_ptr<const Fd> file) {
      const LinkId link{static_cast<uint8_t>(purpose), strand};
      if (!talking(peer)) return;
      if (!file) return channel(peer)->open_link(key_, link);
      channel(peer)->post(key_, Frame::kFile, encode(link), true, std::move(file));
    };
    return {[this](int peer) { post(peer, Frame::kWake); }, introduce};
  }

  // A status that comes unasked leaves alone what the peer answered in a diagnosis.
  void update(int peer, Status status, bool asked) {
    Status& known = peers_[peer].status;
    status.presence = known.presence;
    status.other_end = known.other_end;
    status.alike.clear();
    if (!asked) status.asked = known.asked;
    known = std::move(status);
    peers_[peer].updated = now();
  }

  void mark(const Sighting& gone) {
    Status& known = peers_[gone.rank].status;
    known.silence = status(gone.rank).silence;
    known.presence = gone.presence;
    known.other_end = gone.other_end;
  }

  void mark_left(int peer, uint64_t finished) {
    mark({peer, Presence::kLeft});
    Status& status = peers_[peer].status;
    status.finished = finished;
    if (!status.asked.signature) status.asked = status.last;
  }

  // This rank's own tells whether it has been left out.
  Presence presence(int peer) const { return peers_[peer].status.presence; }
  bool present(int peer) const { return presence(peer) == Presence::kPresent; }
  Sighting sighting(int peer) const { return {peer, presence(peer), peers_[peer].status.other_end}; }
  uint64_t finished(int peer) const { return peers_[peer].status.finished; }

  // What the peer last said, brought up to now.
  Status status(int peer) const {
    Status status = peers_[peer].status;
    status.rank = peer;
    if (present(peer) && channel(peer)) status.silence = channel(peer)->silence();
    for (CallInfo* call : {&status.last, &status.current}) call->age += now() - peers_[peer].updated;
    return status;
  }

  const int rank, size;

 private:
  struct Peer {
    std::shared_ptr<Channel> channel;
    Status status;
    Seconds updated = 0;
    bool talking = false;
  };
  const uint64_t key_;
  std::vector<Peer> peers_;
  std::unordered_map<const Channel*, int> ranks_;
  bool leaving_ = false;
};

}  // namespace aiocoll
