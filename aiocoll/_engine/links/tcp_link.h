// Messages over non-blocking sockets.
#pragma once

#include "links/link.h"

namespace aiocoll {

constexpr size_t kMostStrands = 8;

// How this end sends to a peer. The two ends need not agree.
struct TcpSettings {
  size_t strands;          // connections over which it spreads large messages
  std::string congestion;  // the algorithm to ask the kernel for, if any
  int most_unsent;         // bytes that may wait in a socket for their turn, or 0 for the kernel's choice
};

Transports tcp_links(const std::map<int, TcpSettings>& peers);

}  // namespace aiocoll
