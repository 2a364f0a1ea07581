// A group's control channels, and the last that was heard over each.
#pragma once

#include <functional>

#include "core/channel.h"

namespace aiocoll {

class Peers {
 public:
  Peers(int rank, int size) : rank(rank), size(size), peers_(size) {}
  void connect(int peer, Fd socket, int epoll, uint64_t key) {
    peers_.at(peer).channel = Channel(std::move(socket), epoll, key);
  }
  void hang_up(int peer) { peers_[peer].channel.close(); }
  bool all_hung_up() const;
  // This rank has said goodbye, and from now on only waits for the peers to hang up.
  void leave() { leaving_ = true; }
  bool leaving() const { return leaving_; }

  void post(int peer, Frame kind, std::string_view body = {});
  void tell_all(Frame kind, std::string_view body);
  void flush(Seconds time);
  Seconds next_flush() const { return next_flush_; }
  // Hands over each frame that has come. False if the channel has ended, or the peer has broken the protocol.
  bool read(int peer, const std::function<void(Frame, std::string_view)>& on_frame);

  // A heartbeat leaves alone what the peer answered in a diagnosis.
  void update(int peer, Status status, bool heartbeat);
  void mark(int peer, Presence presence) { peers_[peer].status.presence = presence; }
  void mark_left(int peer, uint64_t finished);
  void excuse_silence(int peer, Seconds until) { peers_[peer].heard = std::max(peers_[peer].heard, until); }

  // This rank's own tells whether the others have expelled it.
  Presence presence(int peer) const { return peers_[peer].status.presence; }
  uint64_t finished(int peer) const { return peers_[peer].status.finished; }
  Seconds silence(int peer, Seconds time) const { return time - peers_[peer].heard; }
  // What the peer last said, brought up to now.
  Status status(int peer) const;

  const int rank, size;

 private:
  struct Peer {
    Channel channel;
    Status status;
    Seconds heard = kNever;  // silence counts only once its engine has spoken
  };
  std::vector<Peer> peers_;
  Seconds next_flush_ = kNever;
  bool leaving_ = false;
};

}  // namespace aiocoll
