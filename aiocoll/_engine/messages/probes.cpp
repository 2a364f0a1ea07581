#include "messages/probes.h"

namespace aiocoll {

void Probes::add(Op& probe) {
  posted_.emplace(std::pair(probe.call->tag, probe.id), &probe);
  look_again(probe.call->tag);
}

void Probes::on_waiting(const Envelope& message) {
  unreported_.insert(message);
  look_again(message.tag);
}

void Probes::take_back(const Envelope& message, bool waits) {
  if (waits) return on_waiting(message);
  taken_back_.insert(message);
}

void Probes::on_put_back(const Envelope& message, bool reported) {
  if (taken_back_.erase(message) || !reported) on_waiting(message);
}

void Probes::look_again(uint64_t tag) {
  if (pending()) due_.insert(tag);
}

bool Probes::report(const std::function<bool(const Envelope&)>& has_receive, const std::function<void(Op&)>& complete) {
  bool any = false;
  for (uint64_t tag : std::exchange(due_, {})) {
    auto probe = posted_.lower_bound({tag, 0});
    auto message = unreported_.lower_bound({tag});
    while (probe != posted_.end() && probe->first.first == tag && message != unreported_.end() && message->tag == tag) {
      if (has_receive(*message)) {
        ++message;
        continue;
      }
      Op& op = *posted_.extract(probe++).mapped();
      op.message = unreported_.extract(message++).value();
      op.out.write(0, sizeof op.message.sender, reinterpret_cast<const char*>(&op.message.sender));
      complete(op);
      any = true;
    }
  }
  if (any) swept_at_ = wall_time();
  return any;
}

}  // namespace aiocoll
