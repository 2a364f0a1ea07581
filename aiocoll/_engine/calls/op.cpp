#include "calls/op.h"

#include <algorithm>

#include "calls/backend_queue.h"

namespace aiocoll {

CallInfo describe(const Record* record) {
  if (!record) return {};
  const Site& site = *record->site;
  const Seconds age = now() - record->started;
  return {record->seq, record->signature(), record->peer, record->label->summary,
          site.file,   site.line,           age,          record->key};
}

void Op::renew() {
  static_cast<Progress&>(*this) = {};
  seq = 0;
  ended = kNever;
  in.clear();
  out.clear();
  blobs.clear();
  if (!keyed()) return;
  key.clear();
  key_hash = 0;
  late.clear();
  met = kNever;
}

void Op::set_key(std::string_view text) {
  if (!text.empty()) key_hash = fnv1a(key = text);
}

bool Op::receives() const {
  const auto is_remote = [](const Task& task) {
    return std::ranges::any_of(task.inputs, [](auto& from) { return from.peer >= 0; });
  };
  return std::ranges::any_of(call->plan->stages,
                             [&](auto& stage) { return std::ranges::any_of(stage.incoming, is_remote); });
}

void Op::copy_arrays() {
  is_detached = true;
  copy = Bytes(in.size() + out.size());
  char* next = copy.data();
  for (Memory* memory : {&in, &out}) {
    const size_t size = memory->size();
    if (!size) continue;
    memory->read(0, size, next);
    memory->clear();
    memory->append(std::exchange(next, next + size), size);
  }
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
