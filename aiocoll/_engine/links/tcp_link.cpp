#include "links/tcp_link.h"

#include <sys/socket.h>

#include <algorithm>
#include <cstring>

namespace aiocoll {
namespace {

// Padded, so that the kernel's copy of the payload does not meet the slow case of `rep movsb` (see kernels.cpp).
struct Framed : Header {
  char padding[64 - sizeof(Header)];
};

// The part of a header and its payload that comes after the first `done` bytes.
struct Remainder {
  Remainder(const Framed& header, const char* payload, size_t size, size_t done) {
    const size_t in_header = std::min(done, sizeof header), in_payload = done - in_header;
    parts[0] = {reinterpret_cast<char*>(const_cast<Framed*>(&header)) + in_header, sizeof header - in_header};
    parts[1] = {const_cast<char*>(payload) + in_payload, size - in_payload};
    message.msg_iov = parts;
    message.msg_iovlen = 2;
  }
  size_t size() const { return parts[0].iov_len + parts[1].iov_len; }

  // A few bytes go through one flat buffer, which the kernel handles faster than a list of two.
  ssize_t send_to(int fd) const {
    if (size() > kFlat) return sendmsg(fd, &message, MSG_NOSIGNAL | MSG_DONTWAIT);
    char flat[kFlat], *at = flat;
    for (const iovec& part : parts) at = std::copy_n(static_cast<char*>(part.iov_base), part.iov_len, at);
    return send(fd, flat, size(), MSG_NOSIGNAL | MSG_DONTWAIT);
  }

  ssize_t receive_from(int fd) {
    if (size() > kFlat) return recvmsg(fd, &message, MSG_DONTWAIT);
    char flat[kFlat];
    const ssize_t got = recv(fd, flat, size(), MSG_DONTWAIT);
    const size_t all = std::max<ssize_t>(got, 0), first = std::min(all, parts[0].iov_len);
    std::copy_n(flat, first, static_cast<char*>(parts[0].iov_base));
    std::copy_n(flat + first, all - first, static_cast<char*>(parts[1].iov_base));
    return got;
  }

  static constexpr size_t kFlat = 1024;
  iovec parts[2];
  msghdr message{};
};

// Staging buffers go back to the pool between messages, so that memory does not grow with the number of peers.
class TcpTransport final : public Transport {
 public:
  void add(int peer, Fd socket);

  char* stage(Bytes& buffer, size_t size) {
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

  void give_back(Bytes& buffer) {
    if (buffer.data()) pool_.push_back(std::move(buffer));
  }

 private:
  std::vector<Bytes> pool_;
};

class TcpLink final : public Link {
 public:
  TcpLink(TcpTransport& transport, Fd socket) : transport_(transport), socket_(std::move(socket)) {}

  bool send(const Header& plain, const Region& region, bool) override {
    const Framed header{plain, {}};
    if (!region.data && region.size && !outgoing_.data()) region.read(transport_.stage(outgoing_, region.size));
    Remainder rest(header, region.data ? region.data : outgoing_.data(), region.size, sent_);
    sent_ += account(rest.send_to(fd()));
    if (sent_ < sizeof header + region.size) return false;
    sent_ = 0;
    transport_.give_back(outgoing_);
    return true;
  }

  const Header* peek(size_t ahead) override {
    if (received_ < sizeof header_) {
      Remainder rest(header_, ahead ? transport_.stage(incoming_, ahead) : nullptr, ahead, received_);
      received_ += account(rest.receive_from(fd()));
      if (received_ < sizeof header_) return nullptr;
    }
    if (header_.size > kMaxSegment) throw ProtocolError("a segment is too large");
    return &header_;
  }

  const char* payload() override {
    return fill(transport_.stage(incoming_, header_.size)) ? incoming_.data() : nullptr;
  }

  bool receive(const Region& region) override {
    if (region.data && !incoming_.data()) return fill(region.data);
    if (!payload()) return false;
    region.write(incoming_.data());
    return true;
  }

  void release() override {
    received_ = 0;
    transport_.give_back(incoming_);
  }

  bool failed() const override { return failed_; }
  bool mid_message() const override { return received_ > 0; }
  void watch(const Wait& wait, std::vector<pollfd>& fds) const override {
    // A failed socket is always ready. Why it failed comes over the control channel.
    if (!failed_) fds.push_back({fd(), static_cast<short>(wait.to_send ? POLLOUT : POLLIN), 0});
  }

 private:
  int fd() const { return socket_.get(); }

  size_t account(ssize_t result) {
    if (result == 0 || (result < 0 && errno != EAGAIN && errno != EINTR)) failed_ = true;
    const size_t bytes = std::max<ssize_t>(result, 0);
    transport_.note_progress(bytes);
    return bytes;
  }

  bool fill(char* payload) {
    const size_t have = received_ - sizeof header_;
    if (have < header_.size) received_ += account(recv(fd(), payload + have, header_.size - have, MSG_DONTWAIT));
    return received_ >= sizeof header_ + header_.size;
  }

  TcpTransport& transport_;
  Fd socket_;
  bool failed_ = false;
  size_t sent_ = 0, received_ = 0;  // of the current message, header included
  Bytes outgoing_, incoming_;
  Framed header_{};
};

void TcpTransport::add(int peer, Fd socket) { links_[peer] = std::make_unique<TcpLink>(*this, std::move(socket)); }

}  // namespace

Transports open_tcp(std::map<int, std::array<Fd, kPurposes>> sockets) {
  Transports opened{"tcp"};
  for (int purpose = 0; purpose < kPurposes && !sockets.empty(); ++purpose) {
    auto transport = std::make_unique<TcpTransport>();
    for (auto& [peer, own] : sockets) transport->add(peer, std::move(own[purpose]));
    opened.by_purpose[purpose] = std::move(transport);
  }
  return opened;
}

}  // namespace aiocoll
