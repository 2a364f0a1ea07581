#include "core/peers.h"

#include <algorithm>

namespace aiocoll {

constexpr Seconds kFlushRetry = 5e-3;

bool Peers::all_hung_up() const {
  return std::ranges::none_of(peers_, [](const Peer& peer) { return peer.channel.open(); });
}

void Peers::post(int peer, Frame kind, std::string_view body) {
  Channel& channel = peers_[peer].channel;
  // A peer that is not reading needs none of what will be said again anyway.
  if (channel.backlog() && kind <= Frame::kProbe) return;
  channel.post(kind, body);
  if (channel.backlog()) next_flush_ = std::min(next_flush_, now() + kFlushRetry);
}

void Peers::tell_all(Frame kind, std::string_view body) {
  for (int peer = 0; peer < size; ++peer) post(peer, kind, body);
}

void Peers::flush(Seconds time) {
  next_flush_ = kNever;
  for (Peer& peer : peers_) {
    peer.channel.flush();
    if (peer.channel.backlog()) next_flush_ = time + kFlushRetry;
  }
}

bool Peers::read(int from, const std::function<void(Frame, std::string_view)>& on_frame) {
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

void Peers::update(int peer, Status status, bool heartbeat) {
  status.presence = presence(peer);
  if (heartbeat) status.asked = peers_[peer].status.asked;
  peers_[peer].status = std::move(status);
}

void Peers::mark_left(int peer, uint64_t finished) {
  Status& status = peers_[peer].status;
  status.presence = Presence::kLeft;
  status.finished = finished;
  if (!status.asked.signature) status.asked = status.last;
}

Status Peers::status(int peer) const {
  Status status = peers_[peer].status;
  status.rank = peer;
  status.silence = std::max(0.0, silence(peer, now()));
  for (CallInfo* call : {&status.last, &status.current}) call->age += status.silence;
  return status;
}

}  // namespace aiocoll
