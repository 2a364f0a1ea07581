#include "control/peers.h"

#include <algorithm>

namespace aiocoll {

Peers::Peers(uint64_t key, int rank, const std::vector<std::shared_ptr<Channel>>& channels)
    : rank(rank), size(channels.size()), key_(key), peers_(size) {
  for (int peer = 0; peer < size; ++peer) {
    if (peer == rank) continue;
    peers_[peer].channel = channels[peer];
    peers_[peer].talking = true;
    ranks_[channels[peer].get()] = peer;
  }
}

int Peers::rank_of(const Channel& channel) const {
  const auto found = ranks_.find(&channel);
  return found == ranks_.end() ? -1 : found->second;
}

bool Peers::may_yet_hang_up() const {
  return std::ranges::any_of(peers_,
                             [](auto& peer) { return peer.talking && peer.channel->contact() < Contact::kSilent; });
}

void Peers::close() {
  ranks_.clear();
  for (int peer = 0; peer < size; ++peer) {
    peers_[peer].status.silence = status(peer).silence;
    peers_[peer].channel = nullptr;
    hang_up(peer);
  }
}

void Peers::post(int peer, Frame kind, std::string_view body, bool flush) {
  if (talking(peer)) channel(peer)->post(key_, kind, body, flush);
}

void Peers::tell_all(Frame kind, std::string_view body, bool flush) {
  for (int peer = 0; peer < size; ++peer) post(peer, kind, body, flush);
}

Signals Peers::signals(Purpose purpose) {
  const auto introduce = [this, purpose](int peer, uint8_t strand, std::shared_ptr<const Fd> file) {
    const LinkId link{static_cast<uint8_t>(purpose), strand};
    if (!talking(peer)) return;
    if (!file) return channel(peer)->open_link(key_, link);
    channel(peer)->post(key_, Frame::kFile, encode(link), true, std::move(file));
  };
  return {[this](int peer) { post(peer, Frame::kWake); }, introduce};
}

void Peers::update(int peer, Status status, bool asked) {
  Status& known = peers_[peer].status;
  status.presence = known.presence;
  status.other_end = known.other_end;
  status.alike.clear();
  if (!asked) status.asked = known.asked;
  known = std::move(status);
  peers_[peer].updated = now();
}

void Peers::mark(const Sighting& gone) {
  Status& known = peers_[gone.rank].status;
  known.silence = status(gone.rank).silence;
  known.presence = gone.presence;
  known.other_end = gone.other_end;
}

void Peers::mark_left(int peer, uint64_t finished) {
  mark({peer, Presence::kLeft});
  Status& status = peers_[peer].status;
  status.finished = finished;
  if (!status.asked.signature) status.asked = status.last;
}

Status Peers::status(int peer) const {
  Status status = peers_[peer].status;
  status.rank = peer;
  if (present(peer) && channel(peer)) status.silence = channel(peer)->silence();
  for (CallInfo* call : {&status.last, &status.current}) call->age += now() - peers_[peer].updated;
  return status;
}

}  // namespace aiocoll
