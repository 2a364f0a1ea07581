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
  Peers(uint64_t key, int rank, const std::vector<std::shared_ptr<Channel>>& channels);
  // The rank at a channel's other end, or -1 if that process is not in the group.
  int rank_of(const Channel& channel) const;
  // A peer's channel. It is null for this rank, and once the group has closed.
  const std::shared_ptr<Channel>& channel(int peer) const { return peers_.at(peer).channel; }

  // Lets nothing more pass between the two in this group.
  void hang_up(int peer) { peers_[peer].talking = false; }
  bool talking(int peer) const { return peers_[peer].talking; }
  // Whether any peer that is still heard has yet to hang up.
  bool may_yet_hang_up() const;
  // Lets go of the channels, each of which closes with its last group.
  void close();
  // Notes that this rank has said goodbye, and from now on only waits for the peers to hang up.
  void leave() { leaving_ = true; }
  bool leaving() const { return leaving_; }

  // These two send a frame, but not to a peer that has hung up. Without `flush` it goes out with the next.
  void post(int peer, Frame kind, std::string_view body = {}, bool flush = true);
  void tell_all(Frame kind, std::string_view body, bool flush = true);
  // What the links of a purpose may ask of the channels.
  Signals signals(Purpose purpose);
  // Records a peer's status. One that comes unasked leaves alone what the peer answered in a diagnosis.
  void update(int peer, Status status, bool asked);
  // These two record that a rank is gone, and why.
  void mark(const Sighting& gone);
  void mark_left(int peer, uint64_t finished);
  // Whether and why a rank is gone. This rank's own tells whether it has been left out.
  Presence presence(int peer) const { return peers_[peer].status.presence; }
  bool present(int peer) const { return presence(peer) == Presence::kPresent; }
  Sighting sighting(int peer) const { return {peer, presence(peer), peers_[peer].status.other_end}; }

  // What the peer last said, brought up to now.
  Status status(int peer) const;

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
