#include "tcp_link.h"

#include <sys/socket.h>

#include <algorithm>
#include <cstring>

namespace aiocoll {
namespace {

// The part of a header and its payload that comes after the first `done` bytes.
struct Remainder {
  Remainder(const Framed& header, const char* payload, size_t size, size_t done) {
    const size_t in_header = std::min(done, sizeof header), in_payload = done - in_header;
    parts[0] = {reinterpret_cast<char*>(const_cast<Framed*>(&header)) + in_header, sizeof header - in_header};
    parts[1] = {const_cast<char*>(payload) + in_payload, size - in_payload};
    message.msg_iov = parts;
    message.msg_iovlen = 2;
  }
  iovec parts[2];
  msghdr message{};
};

}  // namespace

size_t TcpLink::account(ssize_t result) {
  if (result == 0 || (result < 0 && errno != EAGAIN && errno != EINTR)) failed_ = true;
  const size_t bytes = std::max<ssize_t>(result, 0);
  moved_ += bytes;
  return bytes;
}

char* TcpLink::stage(Bytes& buffer, size_t size) {
  if (!buffer.data() && !pool_.empty()) {
    buffer = std::move(pool_.back());
    pool_.pop_back();
  }
  if (buffer.data() && buffer.size() >= size) return buffer.data();
  Bytes larger(size);
  if (buffer.size()) std::memcpy(larger.data(), buffer.data(), buffer.size());
  buffer = std::move(larger);
  return buffer.data();
}

void TcpLink::give_back(Bytes& buffer) {
  if (buffer.data()) pool_.push_back(std::move(buffer));
}

bool TcpLink::send(const Header& plain, const Region& region) {
  const Framed header{plain, {}};
  if (!region.data && region.size && !outgoing_.data()) region.read(stage(outgoing_, region.size));
  Remainder rest(header, region.data ? region.data : outgoing_.data(), region.size, sent_);
  sent_ += account(sendmsg(fd(), &rest.message, MSG_NOSIGNAL | MSG_DONTWAIT));
  if (sent_ < sizeof header + region.size) return false;
  sent_ = 0;
  give_back(outgoing_);
  return true;
}

const Header* TcpLink::peek(size_t ahead) {
  if (received_ < sizeof header_) {
    Remainder rest(header_, ahead ? stage(incoming_, ahead) : nullptr, ahead, received_);
    received_ += account(recvmsg(fd(), &rest.message, MSG_DONTWAIT));
    if (received_ < sizeof header_) return nullptr;
  }
  if (header_.size > kMaxSegment) throw ProtocolError("a segment is too large");
  return &header_;
}

bool TcpLink::fill(char* payload) {
  const size_t have = received_ - sizeof header_;
  if (have < header_.size) received_ += account(recv(fd(), payload + have, header_.size - have, MSG_DONTWAIT));
  return received_ >= sizeof header_ + header_.size;
}

const char* TcpLink::payload() { return fill(stage(incoming_, header_.size)) ? incoming_.data() : nullptr; }

bool TcpLink::receive(const Region& region) {
  if (region.data && !incoming_.data()) return fill(region.data);
  if (!payload()) return false;
  region.write(incoming_.data());
  return true;
}

void TcpLink::release() {
  received_ = 0;
  give_back(incoming_);
}

}  // namespace aiocoll
