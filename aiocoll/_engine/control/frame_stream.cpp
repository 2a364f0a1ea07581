#include "control/frame_stream.h"

#include <algorithm>

namespace aiocoll {

void FrameStream::post(uint64_t group, Frame kind, std::string_view body, std::shared_ptr<const Fd> file) {
  if (file) files_out_.emplace_back(kept_from_ + outgoing_.size(), std::move(file));
  const Prefix prefix{static_cast<uint32_t>(body.size()), kind, group};
  outgoing_.append(reinterpret_cast<const char*>(&prefix), sizeof prefix).append(body);
}

// A file goes with the first byte of its frame.
void FrameStream::flush(Socket& socket) {
  while (backlog() && socket.open() && !socket.cannot_send()) {
    const bool with_file = !files_out_.empty() && files_out_.front().first == sent_;
    const size_t end = files_out_.size() > with_file ? files_out_[with_file].first - kept_from_ : outgoing_.size();
    const std::span bytes(outgoing_.data() + (sent_ - kept_from_), outgoing_.data() + end);
    const size_t moved = with_file ? socket.send_with(bytes, *files_out_.front().second) : socket.send(bytes);
    if (!moved) return;
    sent_ += moved;
    if (with_file) files_out_.pop_front();
  }
}

bool FrameStream::fill(Socket& socket) {
  incoming_.erase(0, std::exchange(parsed_, 0));
  char buffer[16 << 10];
  const size_t got = socket.receive_with(buffer, files_in_), repeated = std::min<uint64_t>(got, to_skip_);
  drained_ = got < sizeof buffer && !socket.tls();
  to_skip_ -= repeated;
  received_ += got - repeated;
  incoming_.append(buffer + repeated, got - repeated);
  return got;
}

std::optional<Message> FrameStream::next() {
  const std::string_view rest = std::string_view(incoming_).substr(parsed_);
  if (rest.size() < sizeof(Prefix)) return {};
  Prefix prefix;
  std::memcpy(&prefix, rest.data(), sizeof prefix);
  if (prefix.size > kMaxFrame) throw ProtocolError("a frame is too large");
  if (rest.size() < sizeof prefix + prefix.size) return {};
  parsed_ += sizeof prefix + prefix.size;
  Message message{prefix.group, prefix.kind, std::string(rest.substr(sizeof prefix, prefix.size))};
  if (message.kind != Frame::kFile) return message;
  if (files_in_.empty()) throw ProtocolError("a frame lacks its file");
  message.file = std::move(files_in_.front());
  files_in_.pop_front();
  return message;
}

void FrameStream::acknowledge(uint64_t position) {
  if (position <= kept_from_) return;
  if (position > kept_from_ + outgoing_.size()) throw ProtocolError("more was acknowledged than sent");
  // After a restart the peer may have what is being sent again. It counts those bytes as it skips them.
  position = std::min(position, sent_);
  outgoing_.erase(0, position - kept_from_);
  kept_from_ = position;
}

void FrameStream::restart(uint64_t theirs) {
  if (theirs > received_) throw ProtocolError("a stream resumes past a gap");
  to_skip_ = received_ - theirs;
  sent_ = kept_from_;
}

}  // namespace aiocoll
