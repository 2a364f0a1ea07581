// Messages over one non-blocking socket. No call waits: it returns null or false, and is repeated later.
#pragma once

#include <vector>

#include "base/memory.h"
#include "links/message.h"

namespace aiocoll {

// Padded, so that the kernel's copy of the payload does not meet the slow case of `rep movsb` (see kernels.cpp).
struct Framed : Header {
  char padding[64 - sizeof(Header)];
};

class TcpLink {
 public:
  // Staging buffers go back to `pool` between messages, so that memory does not grow with the number of peers.
  TcpLink(Fd socket, std::vector<Bytes>& pool) : socket_(std::move(socket)), pool_(pool) {}

  bool send(const Header& header, const Region& region);
  // `ahead` bytes of payload are read along with the header, to save a system call. It must not exceed the payload.
  const Header* peek(size_t ahead);
  const char* payload();
  bool receive(const Region& region);
  void release();

  int fd() const { return socket_.get(); }
  bool failed() const { return failed_; }
  bool mid_message() const { return received_ > 0; }
  // Bytes moved so far in both directions: part of a message is progress too.
  uint64_t moved() const { return moved_; }

 private:
  size_t account(ssize_t result);
  char* stage(Bytes& buffer, size_t size);
  void give_back(Bytes& buffer);
  bool fill(char* payload);

  Fd socket_;
  std::vector<Bytes>& pool_;
  bool failed_ = false;
  uint64_t moved_ = 0;
  size_t sent_ = 0, received_ = 0;  // of the current message, header included
  Bytes outgoing_, incoming_;
  Framed header_{};
};

}  // namespace aiocoll
