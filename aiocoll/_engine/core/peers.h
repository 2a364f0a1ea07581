// A group's control channels, and the last that was heard over each.
#pragma once

#include <algorithm>
#include <functional>

#include "core/channel.h"

namespace aiocoll {

class Peers {
 public:
  Peers(int rank, int size) : rank(rank), size(size), peers_(size) {}
  void connect(int peer, Socket socket, int epoll, uint64_t key) {
    peers_.at(peer).channel = Channel(std::move(socket), epoll, key);
  }
  void hang_up(int peer) { peers_[peer].channel.close(); }

  bool all_hung_up() const {
    return std::ranges::none_of(peers_, [](const Peer& peer) { return peer.channel.open(); });
  }

  // This rank has said goodbye, and from now on only waits for the peers to hang up.
  void leave() { leaving_ = true; }
  bool leaving() const { return leaving_; }

  void post(int peer, Frame kind, std::string_view body = {}) {
    Channel& channel = peers_[peer].channel;
    // A peer that is not reading needs none of what will be said again anyway.
    if (channel.backlog() && kind <= Frame::kProbe) return;
    channel.post(kind, body);
    if (channel.backlog()) next_flush_ = std::min(next_flush_, now() + kFlushRetry);
  }

  void tell_all(Frame kind, std::string_view body) {
    for (int peer = 0; peer < size; ++peer) post(peer, kind, body);
  }

  void flush(Seconds time) {
    next_flush_ = kNever;
    for (Peer& peer : peers_) {
      peer.channel.flush();
      if (peer.channel.backlog()) next_flush_ = time + kFlushRetry;
    }
  }

  Seconds next_flush() const { return next_flush_; }

  // Hands over each frame that has come. False if the channel has ended, or the peer has broken the protocol.
  bool read(int from, const std::function<void(Frame, std::string_view)>& on_frame) {
    Peer& peer = peers_[from];
    try {
      while (peer.channel.fill()) {
        peer.heard = now();
        while (auto frame = peer.channel.next()) {
          if (!leaving_) {
            on_frame(frame->first, frame->second);
          } else if (frame->first == Frame::kGoodbye) {
            hang_up(from);  // both leave at once, and neither needs more from the other
          }
        }
      }
      return !peer.channel.ended();
    } catch (const ProtocolError&) {
      return false;
    }
  }

  // A heartbeat leaves alone what the peer answered in a diagnosis.
  void update(int peer, Status status, bool heartbeat) {
    status.presence = presence(peer);
    if (heartbeat) status.asked = peers_[peer].status.asked;
    peers_[peer].status = std::move(status);
  }

  void mark(int peer, Presence presence) { peers_[peer].status.presence = presence; }

  void mark_left(int peer, uint64_t finished) {
    Status& status = peers_[peer].status;
    status.presence = Presence::kLeft;
    status.finished = finished;
    if (!status.asked.signature) status.asked = status.last;
  }

  void excuse_silence(int peer, Seconds until) { peers_[peer].heard = std::max(peers_[peer].heard, until); }

  // This rank's own tells whether the others have expelled it.
  Presence presence(int peer) const { return peers_[peer].status.presence; }
  uint64_t finished(int peer) const { return peers_[peer].status.finished; }
  Seconds silence(int peer, Seconds time) const { return time - peers_[peer].heard; }

  // What the peer last said, brought up to now.
  Status status(int peer) const {
    Status status = peers_[peer].status;
    status.rank = peer;
    status.silence = std::max(0.0, silence(peer, now()));
    for (CallInfo* call : {&status.last, &status.current}) call->age += status.silence;
    return status;
  }

  const int rank, size;

 private:
  static constexpr Seconds kFlushRetry = 5e-3;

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
