// Sends and receives, matched by peer and tag. Guarded by the group's lock.
//
// A small message goes at once if the sender has credit, and waits in the receiver's memory until it is asked for. Any
// other is only offered, and moves once the receiver accepts it. So a link can always be read, whatever is waiting.
// A receive that is given up after that leaves its message to come into this rank's own memory, and wait there.
// A group that is to be replaced can be sealed: it sends no more, and what has come passes to the next group's mailbox.
// For a GPU's message, the acceptance carries the receiver's launch time, and the empty data the time decided.
#pragma once

#include <deque>
#include <unordered_map>

#include "links/links.h"
#include "messages/copier.h"
#include "messages/probes.h"

namespace aiocoll {

constexpr size_t kMaxOffers = 1 << 16;

// A receive met a message of another dtype or shape.
struct MailMismatch {
  const Op* receive;
  uint64_t signature;
};

class Mailbox {
  struct Arrival;

 public:
  using Unreceived = std::vector<Arrival>;

  Mailbox(int rank, int size, Links& links, std::function<void(Op&)> complete)
      : rank_(rank), size_(size), links_(links), complete_(std::move(complete)) {}

  // These five may complete ops, and throw MailMismatch.
  void add(Op& op);
  bool advance();
  // The first advance() after an add(), which does only what may end that op.
  bool advance_for(const Op& op);
  // Returns the message of a receive that has begun to its place among those that wait, or takes back a probe's report.
  // Receives that are already posted do not get it until rematch(), or until another is added: they may be about to be
  // cancelled too.
  void put_back(Op& op);
  void rematch(int peer, uint64_t tag, bool offers_too = true);
  // Takes out a receive that has not been matched, or a probe.
  bool withdraw(const Op& op);
  // Has advance() read all that has come from this peer, though nothing may be waiting for it.
  void check(int peer);
  // The peer has left after sending this many messages. They are all read, asked for or not.
  void drain(int peer, uint64_t messages);
  void reset();

  void seal(bool sealed) { sealed_ = sealed; }
  // The peer has sealed its mailbox after sending this many messages. They are all read, asked for or not.
  void expect(int peer, uint64_t messages);
  // What waited here when it was reset, if it was sealed by then. In the order of arrival.
  Unreceived bequeath() { return std::exchange(unreceived_, {}); }
  // `ranks` gives each sender's rank in this group, or -1.
  void inherit(Unreceived messages, const std::vector<int>& ranks);

  bool busy() const { return !active_.empty() || copier_.busy() || probes_.pending(); }
  bool moves_bulk() const { return mid_bulk_ || copying(); }
  bool copying() const { return copier_.busy(); }
  bool copying(const Op& op) const { return copier_.busy(op); }
  bool full(int peer) const;
  bool drained(int peer) const;
  bool needs(int peer) const;
  uint64_t sent_to(int peer) const;
  // How many of a peer's messages are here whole, and wait for a receive.
  size_t waiting_from(int peer) const;
  const std::vector<Wait>& waits() const { return waits_; }

 private:
  enum Kind : uint32_t { kEager, kOffer, kAccept, kData, kCredit };
  struct Outgoing {
    Header header;
    Op* op;
    size_t offset;
  };
  struct Arrival {
    uint64_t signature, total;
    uint64_t offer;  // 0 if the data is here, or is coming
    size_t credit;
    Bytes data;
    std::shared_ptr<Parcel> parcel;  // in place of `data`, for arrays that were put back and for this rank's own
    Envelope envelope;
    bool coming = false;  // it was put back half way, and no receive can have it until the rest is here
    bool wanted = false;  // one waits for that
    bool whole() const { return !offer && !coming; }
    Region part(size_t offset, size_t size);
  };
  using Place = std::pair<uint64_t, uint64_t>;  // a tag, then a number that grows with time
  struct Incoming {
    Op* op;
    size_t offset;
    Arrival* arrival;  // in place of the op, once that has been given up
  };
  struct Peer {
    std::deque<Outgoing> queue;
    std::unordered_map<uint64_t, Op*> offered;
    std::unordered_map<uint64_t, Incoming> accepted;
    std::map<Place, Op*> posted;
    std::map<Place, Arrival> arrived;
    size_t sends = 0, spent = 0, owed = 0, kept = 0, offers_kept = 0;
    uint64_t latest = 0;  // the time of the last arrival
    bool left = false, active = false, checking = false;
    uint64_t offers_made = 0, offers_seen = 0, sent = 0, read = 0, to_read = 0;
  };
  const Peer* find(int peer) const;
  Peer& peer_at(int rank);
  void activate(int rank);
  bool expects(int rank, const Peer& peer) const;
  bool is_active(int rank, const Peer& peer) const;
  void add_send(Peer& peer, Op& op);
  void arrive(int rank, const Header& header, Arrival arrival, const char* data);
  Arrival& keep(Arrival arrival);
  void match(Op& op, Arrival& arrival, const char* data);
  bool read_data(int rank, Peer& peer, const Header& header);
  bool answer_probes();
  bool write(int rank, Peer& peer);
  bool read(int rank, Peer& peer);

  const int rank_, size_;
  Links& links_;
  const std::function<void(Op&)> complete_;
  std::vector<std::unique_ptr<Peer>> peers_;  // by rank, each made when it is first needed
  std::vector<int> active_;                   // the ranks whose links advance() tends
  Copier copier_;
  Probes probes_;
  uint64_t arrivals_ = uint64_t{1} << 32;  // from all peers. Lower numbers are for inherited messages.
  bool sealed_ = false;
  bool mid_bulk_ = false;  // the last segment of a very large message to move was not its end
  Unreceived unreceived_;
  std::vector<Wait> waits_;
};

}  // namespace aiocoll
