#include "calls/op.h"

#include <algorithm>

#include "calls/backend_queue.h"

namespace aiocoll {

CallInfo describe(const Record* record) {
  if (!record) return {};
  const auto& [seq, peer, label, site, started, ended, failed] = *record;
  return {seq, label->signature, peer, label->summary, site->file, site->line, now() - started};
}

void Op::renew() {
  static_cast<Progress&>(*this) = {};
  seq = 0;
  ended = kNever;
  in.clear();
  out.clear();
  blobs.clear();
}

void Op::add_blob(size_t number, size_t size) {
  if (call->cargo != Call::kState && size > kMaxObject) throw ProtocolError("an object is too large");
  blobs.emplace(number, call->cargo == Call::kState ? Bytes::for_arrays(size) : Bytes(size));
  blob_bytes += size;
}

Region Op::message_part(size_t offset, size_t size) const {
  return call->into_blob() ? Region{blobs.at(0).data() + offset, size} : Region::of(payload(), offset, size);
}

void Op::propose() { launch_time = std::max(launch_time, backend->propose(*this)); }

}  // namespace aiocoll
