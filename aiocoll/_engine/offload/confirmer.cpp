#include "offload/confirmer.h"

namespace aiocoll {

bool Confirmer::advance() {
  const uint64_t progress = links_.progress();
  waits_.clear();
  for (size_t level = 0; level < lanes_[0].levels(); ++level) {
    read(level);
    if (lanes_[0].awaits(level) || lanes_[1].awaits(level)) waits_.push_back({lanes_[0].source(level), false});
  }
  std::array<uint64_t, 2> reached;
  for (const uint32_t keyed : {0, 1}) {
    reached[keyed] = lanes_[keyed].spread(
        [&](int peer, uint64_t place) { unsent_.emplace_back(peer, Header{place, 0, 0, 0, keyed}); });
  }
  write();
  const bool has_risen = unsent_.empty() && std::exchange(confirmed_, reached) != reached;
  return has_risen || links_.progress() != progress;
}

void Confirmer::read(size_t level) {
  const int peer = lanes_[0].source(level);
  while (const Header* header = links_.peek(peer, 0)) {
    if (header->size || header->kind > 1) throw ProtocolError("a confirmation makes no sense");
    if (!links_.payload(peer)) return;
    lanes_[header->kind].hear(level, header->id);
    links_.release(peer);
  }
}

void Confirmer::write() {
  for (; !unsent_.empty(); unsent_.pop_front()) {
    const auto& [peer, header] = unsent_.front();
    if (links_.send({&peer, 1}, header, {})) continue;
    waits_.push_back({peer, true});
    break;
  }
  links_.flush();
}

}  // namespace aiocoll
