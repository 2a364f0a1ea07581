// Messages over non-blocking sockets.
#pragma once

#include "links/link.h"
#include "links/socket.h"

namespace aiocoll {

// Each peer has a connected socket for each purpose.
Transports open_tcp(std::map<int, std::array<Socket, kPurposes>> sockets);

}  // namespace aiocoll
