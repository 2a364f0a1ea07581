// The frames that pass between two processes: a 4-byte length, a kind, a group and a body. What the peer has not
// acknowledged is kept, so that the stream can go on over another socket with nothing lost or repeated. It never waits.
#pragma once

#include <optional>

#include "control/wire.h"
#include "links/socket.h"

namespace aiocoll {

constexpr size_t kMaxFrame = 16 << 20;

struct Message {
  uint64_t group;
  Frame kind;
  std::string body;
  Fd file = Fd();
  Socket socket = Socket();
};

class FrameStream {
 public:
  // Queues a frame, with a file if the socket is a unix one.
  void post(uint64_t group, Frame kind, std::string_view body, std::shared_ptr<const Fd> file = {});
  // Sends as much of the queue as the socket takes.
  void flush(Socket& socket);
  // Reads what has come, or part of it, and says whether there was anything.
  bool fill(Socket& socket);
  // Takes the next whole frame that has been read. Throws ProtocolError.
  std::optional<Message> next();
  // Forgets what the peer has received. Positions count the bytes of all frames so far.
  void acknowledge(uint64_t position);
  // Goes on over a new socket: this end sends again from kept_from(), and the peer from `theirs`.
  void restart(uint64_t theirs);
  // Whether the last fill() probably left nothing.
  bool drained() const { return drained_; }
  uint64_t kept_from() const { return kept_from_; }
  uint64_t sent() const { return sent_; }
  uint64_t received() const { return received_; }
  bool backlog() const { return sent_ < kept_from_ + outgoing_.size(); }

 private:
  struct [[gnu::packed]] Prefix {
    uint32_t size;
    Frame kind;
    uint64_t group;
  };
  std::string incoming_, outgoing_;
  size_t parsed_ = 0;
  bool drained_ = false;
  uint64_t kept_from_ = 0, sent_ = 0, received_ = 0, to_skip_ = 0;
  std::deque<std::pair<uint64_t, std::shared_ptr<const Fd>>> files_out_;  // by position
  std::deque<Fd> files_in_;
};

}  // namespace aiocoll
