#include "links/tcp_link.h"

#include <netinet/in.h>
#include <netinet/tcp.h>

#include <algorithm>
#include <cstring>

namespace aiocoll {
namespace {

// Padded, so that the kernel's copy of the payload does not meet the slow case of `rep movsb` (see kernels.cpp).
struct Framed : Header {
  uint8_t next_strand;  // on which the following message comes
  char padding[63 - sizeof(Header)];
};

// Of a whole block. A smaller one is faster on one connection that it has warmed than on several cold ones.
constexpr size_t kSmallestSpread = 2 << 20;
constexpr size_t kReadAhead = 16 << 10;

// Staging buffers go back to the pool between messages, so that memory does not grow with the number of peers.
class TcpTransport final : public Transport {
 public:
  TcpTransport(const std::map<int, TcpSettings>& peers, bool reads_ahead);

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

  const bool reads_ahead;  // since its reader cannot know the next message's size
  int last_sent_on = -1;   // the socket of the latest whole message

 private:
  std::vector<Bytes> pool_;
};

// Large messages take turns on several connections, its strands, since TCP's window and a network's limits on a flow
// bind each alone. They stay in order, because each says where the next is.
class TcpLink final : public Link {
 public:
  TcpLink(TcpTransport& transport, int peer, TcpSettings settings)
      : transport_(transport), peer_(peer), settings_(std::move(settings)) {
    if (!settings_.strands) throw std::invalid_argument("a link needs a strand");
  }

  void open() override { open(0); }

  void attach(LinkHandoff handoff) override {
    if (!handoff.socket.open()) return open(handoff.strand);
    Strand& given = strand(handoff.strand);
    if (given.socket.open()) throw ProtocolError("a link was opened twice");
    given = {std::move(handoff.socket), true};
    if (Tls* tls = given.socket.tls()) tls->read_ahead();
    // If the kernel lacks it, or keeps it from this user, the host's own choice stays.
    const std::string& name = settings_.congestion;
    if (!name.empty()) setsockopt(given.socket.fd(), IPPROTO_TCP, TCP_CONGESTION, name.data(), name.size());
  }

  bool send(const Header& plain, const Region& region, const SendOptions&) override {
    if (!next_out_) next_out_ = plain.total < kSmallestSpread ? out_ : next_strand();
    Socket& socket = strands_[out_].socket;
    if (!socket.open()) return false;
    if (settings_.most_unsent && !sent_) bound_unsent(strands_[out_]);
    const Framed header{plain, *next_out_, {}};
    if (!region.data && region.size && !outgoing_.data()) region.read(transport_.stage(outgoing_, region.size));
    const std::span head(reinterpret_cast<const char*>(&header), sizeof header);
    const std::span payload(region.data ? region.data : outgoing_.data(), region.size);
    sent_ += counted(sent_ < head.size() ? socket.send(head.subspan(sent_), payload)
                                         : socket.send(payload.subspan(sent_ - head.size())));
    if (sent_ < sizeof header + region.size) return false;
    sent_ = 0;
    transport_.last_sent_on = socket.fd();
    out_ = *std::exchange(next_out_, std::nullopt);
    transport_.give_back(outgoing_);
    return true;
  }

  const Header* peek(size_t ahead) override {
    if (received_ < sizeof header_) {
      Socket& socket = strands_[in_].socket;
      if (!socket.open()) return nullptr;
      const std::span head = std::span(reinterpret_cast<char*>(&header_), sizeof header_).subspan(received_);
      received_ +=
          ahead ? counted(socket.receive(head, {transport_.stage(incoming_, ahead), ahead})) : read(head, true);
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
    strand(header_.next_strand);
    in_ = header_.next_strand;
    transport_.give_back(incoming_);
  }

  bool failed() const override {
    return any([](const Socket& socket) { return socket.cannot_send() || socket.ended(); });
  }

  bool tampered_with() const override {
    return any([](const Socket& socket) { return socket.error() == Tls::kForged; });
  }

  bool is_blackholed(Seconds time) const override {
    return any([&](const Socket& socket) {
      tcp_info info{};
      socklen_t size = sizeof info;
      getsockopt(socket.fd(), IPPROTO_TCP, TCP_INFO, &info, &size);
      return info.tcpi_unacked && info.tcpi_retransmits && info.tcpi_last_ack_recv > time * 1e3;
    });
  }

  bool unconnected() const override { return !strands_[in_].socket.open(); }
  bool mid_message() const override { return received_ > 0; }
  void watch(const Wait& wait, std::vector<pollfd>& fds) const override {
    // A failed socket is always ready. Why it failed comes over the control channel.
    const Socket& socket = strands_[wait.to_send ? out_ : in_].socket;
    if (!failed() && socket.open())
      fds.push_back({socket.fd(), static_cast<short>(wait.to_send ? POLLOUT : POLLIN), 0});
  }

 private:
  struct Strand {
    Socket socket = Socket();
    bool asked_for = false;
    int most_unsent = 0;
    Bytes read_ahead;
    std::span<const char> unread;  // of that
  };

  Strand& strand(size_t number) {
    if (number >= kMostStrands) throw ProtocolError("a link has no such strand");
    if (number >= strands_.size()) strands_.resize(number + 1);
    return strands_[number];
  }

  void open(uint8_t number) {
    if (!std::exchange(strand(number).asked_for, true)) transport_.signals().introduce(peer_, number, nullptr);
  }

  // Only while flows take turns. A lone one would run dry at times, which keeps BBR from learning the link's rate.
  void bound_unsent(Strand& strand) {
    const int fd = strand.socket.fd(), most = transport_.last_sent_on == fd ? 0 : settings_.most_unsent;
    if (std::exchange(strand.most_unsent, most) != most)
      setsockopt(fd, IPPROTO_TCP, TCP_NOTSENT_LOWAT, &most, sizeof most);
  }

  // It never waits for one to connect.
  uint8_t next_strand() {
    for (size_t number = 1; number < settings_.strands; ++number) open(number);
    const uint8_t next = (out_ + 1) % settings_.strands;
    return strands_[next].socket.open() ? next : out_;
  }

  bool any(auto test) const { return std::ranges::any_of(strands_, test, &Strand::socket); }

  size_t counted(size_t bytes) {
    transport_.note_progress(bytes);
    return bytes;
  }

  // A small message comes in one system call with its header. TLS reads ahead by itself.
  size_t read(std::span<char> into, bool is_header) {
    Strand& from = strands_[in_];
    if (from.unread.empty()) {
      if (!is_header || !transport_.reads_ahead || from.socket.tls()) return counted(from.socket.receive(into));
      char* buffer = transport_.stage(from.read_ahead, kReadAhead);
      from.unread = {buffer, from.socket.receive({buffer, kReadAhead})};
    }
    const size_t size = std::min(into.size(), from.unread.size());
    std::copy_n(from.unread.data(), size, into.data());
    from.unread = from.unread.subspan(size);
    if (from.unread.empty()) transport_.give_back(from.read_ahead);
    return counted(size);
  }

  bool fill(char* payload) {
    const size_t have = received_ - sizeof header_;
    if (have < header_.size) received_ += read({payload + have, header_.size - have}, false);
    return received_ >= sizeof header_ + header_.size;
  }

  TcpTransport& transport_;
  const int peer_;
  const TcpSettings settings_;
  std::vector<Strand> strands_ = std::vector<Strand>(1);
  uint8_t out_ = 0, in_ = 0;         // the strands of the current messages
  std::optional<uint8_t> next_out_;  // chosen once for each message
  size_t sent_ = 0, received_ = 0;   // of the current message, header included
  Bytes outgoing_, incoming_;
  Framed header_{};
};

TcpTransport::TcpTransport(const std::map<int, TcpSettings>& peers, bool reads_ahead) : reads_ahead(reads_ahead) {
  for (const auto& [peer, settings] : peers) links_[peer] = std::make_unique<TcpLink>(*this, peer, settings);
}

}  // namespace

Transports tcp_links(const std::map<int, TcpSettings>& peers) {
  Transports transports{"tcp"};
  for (int purpose = 0; purpose < kPurposes && !peers.empty(); ++purpose)
    transports.by_purpose[purpose] = std::make_unique<TcpTransport>(peers, purpose == kMail || purpose >= kKeyNotes);
  return transports;
}

}  // namespace aiocoll
