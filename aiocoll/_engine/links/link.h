// What a way of moving bytes must offer. Nothing outside such a way's own files knows which ways there are. No method
// waits: it returns null or false, and is repeated later with the same arguments. Guarded by the group's lock.
#pragma once

#include <poll.h>

#include <array>
#include <functional>
#include <map>
#include <span>

#include "base/memory.h"
#include "links/message.h"
#include "links/socket.h"

namespace aiocoll {

// A group has separate links for each, so that none waits behind another.
enum Purpose { kCollectives, kMail, kKeyedCollectives, kKeyNotes, kConfirmations, kPurposes };

// A link that work is waiting on.
struct Wait {
  int peer;
  bool to_send;
};

// What links can ask of the control channels.
struct Signals {
  std::function<void(int peer)> wake;
  // The peer's link gets attach(): with this file, or else with a new connection, whose other end comes here.
  std::function<void(int peer, uint8_t strand, std::shared_ptr<const Fd> file)> introduce;
};

// What a peer has introduced. With neither a file nor a socket, it asks this end to open that strand.
struct LinkHandoff {
  uint8_t strand;  // which of the link's connections it is, if there are several
  Fd file;
  Socket socket;
};

// What a link may do with a segment rather than copy it. All of it holds until loans_returned() or recall_loans().
struct SendOptions {
  bool steady = false;  // it stays as it is until the peer has read it, so it may be lent
  Region write_back;    // where the peer may put what it reduces it to
};

// Carries messages to and from one peer, in order. It costs next to nothing until one of the two opens it.
class Link {
 public:
  virtual ~Link() = default;
  // Before the first send(), which may fail until the link is up. Opening it again does nothing.
  virtual void open() = 0;
  virtual void attach(LinkHandoff) = 0;

  virtual bool send(const Header& header, const Region& region, const SendOptions& options) = 0;
  // The next message's header, if it has come. `ahead` bytes of its payload, which it must have, may be read with it.
  virtual const Header* peek(size_t ahead) = 0;
  // After peek(), one of these two, and then release().
  virtual const char* payload() = 0;
  virtual bool receive(const Region& region) = 0;
  virtual void release() = 0;
  // After payload(): the sender's `write_back`, which may be written until release(), or else null.
  virtual char* write_back() { return nullptr; }
  // Once for each segment that was sent with a `write_back`, as its result comes. If that was written back, this is
  // given the place again, and puts it there unless the peer could.
  virtual void take_back(const Region*) {}
  // Whether the payload, which has just been read, was the sender's all that time. If not, its call can only fail.
  virtual bool intact() { return true; }

  // Whether nothing more will ever move.
  virtual bool failed() const = 0;
  // Whether that is because bytes were changed on their way.
  virtual bool tampered_with() const { return false; }
  // Whether nothing that it has sent for so long has arrived, as when a NAT has forgotten it.
  virtual bool is_blackholed(Seconds) const { return false; }
  // Whether it needs a connection that has yet to come.
  virtual bool unconnected() const { return false; }
  // Whether part of a message has come, so that the rest must be read even if no call waits for it.
  virtual bool mid_message() const = 0;
  // Adds the descriptor that tells when a wait is over. A link that has none must have its peer wake() this rank.
  virtual void watch(const Wait&, std::vector<pollfd>&) const = 0;
  // The peer has left, so what it has not read must hold nothing up.
  virtual void forget() {}
};

// A group's links of one kind for one purpose, and whatever they share.
class Transport {
 public:
  struct Activity {
    uint64_t progress = 0;  // grows whenever any byte moves
    Signals signals;
  };
  virtual ~Transport() = default;
  const std::map<int, std::unique_ptr<Link>>& links() const { return links_; }
  void report_to(Activity& activity) { activity_ = &activity; }
  void note_progress(size_t bytes) { activity_->progress += bytes; }
  const Signals& signals() const { return activity_->signals; }

  // Plans ask for this only among ranks that share memory.
  virtual bool multicast(std::span<const int>, const Header&, const Region&, const SendOptions&) {
    throw std::logic_error("a plan publishes to a rank on another host");
  }
  // Adds the peers that can end a wait.
  virtual void add_blockers(const Wait& wait, std::vector<int>& peers) { peers.push_back(wait.peer); }
  virtual void set_asleep(bool) {}
  // Wakes the peers that sleep though they have been sent something, or given room. It must follow each round of those.
  virtual void flush() {}
  // For links that lend: whether the peers have read all that was lent, and the end of all loans for good.
  virtual bool loans_returned(std::vector<Wait>&) { return true; }
  virtual void recall_loans() {}
  // Whether a peer may yet read or write an array of this rank's where it lies.
  virtual bool has_loans() const { return false; }

 protected:
  std::map<int, std::unique_ptr<Link>> links_;  // by peer

 private:
  Activity* activity_ = nullptr;
};

// All of a group's links of one kind. `name` ends the names of their counters.
struct Transports {
  std::string name;
  std::array<std::unique_ptr<Transport>, kPurposes> by_purpose;
};

}  // namespace aiocoll
