#include "links/socket.h"

#include <fcntl.h>
#include <netdb.h>
#include <netinet/in.h>
#include <netinet/tcp.h>
#include <pthread.h>

#include <algorithm>
#include <cstring>
#include <set>

namespace aiocoll {
namespace {

// Never freed, since sockets may close after static objects are destroyed.
struct OpenSockets {
  std::mutex mutex;
  std::set<int> descriptors;

  static OpenSockets& all() {
    static OpenSockets* const sockets = [] {
      pthread_atfork([] { all().mutex.lock(); }, [] { all().mutex.unlock(); }, [] { all().let_go(); });
      return new OpenSockets;
    }();
    return *sockets;
  }

  // The numbers stay taken, so that an inherited object that closes one cannot hit a file of the child's own.
  void let_go() {
    const Fd null(::open("/dev/null", O_RDWR | O_CLOEXEC));
    for (int descriptor : descriptors) dup3(null.get(), descriptor, O_CLOEXEC);
    descriptors.clear();
    mutex.unlock();
  }
};

void enable(int fd, int level, int option) {
  const int on = 1;
  setsockopt(fd, level, option, &on, sizeof on);
}

// Up to this size, the kernel handles one flat buffer faster than a list of two.
constexpr size_t kFlat = 1024;

struct Parts {
  Parts(std::span<const char> head, std::span<const char> rest)
      : parts{{const_cast<char*>(head.data()), head.size()}, {const_cast<char*>(rest.data()), rest.size()}} {}
  msghdr* get() { return &message; }
  iovec parts[2];
  msghdr message{.msg_iov = parts, .msg_iovlen = 2};
};

struct WithFile {
  explicit WithFile(std::span<const char> bytes) : part{const_cast<char*>(bytes.data()), bytes.size()} {}
  iovec part;
  alignas(cmsghdr) char control[CMSG_SPACE(sizeof(int))] = {};
  msghdr message{.msg_iov = &part, .msg_iovlen = 1, .msg_control = control, .msg_controllen = CMSG_LEN(sizeof(int))};
};

}  // namespace

Address::Address(const std::string& numeric_host, int port) {
  const addrinfo hints{.ai_flags = AI_NUMERICHOST | AI_NUMERICSERV, .ai_socktype = SOCK_STREAM};
  addrinfo* found;
  if (getaddrinfo(numeric_host.c_str(), std::to_string(port).c_str(), &hints, &found)) {
    throw std::invalid_argument(numeric_host + " is not an IP address");
  }
  std::memcpy(&name, found->ai_addr, size = found->ai_addrlen);
  freeaddrinfo(found);
}

Socket::Socket(Fd fd, std::unique_ptr<Tls> tls) : fd_(std::move(fd)), tls_(std::move(tls)) {
  if (!fd_) return;
  OpenSockets& sockets = OpenSockets::all();
  std::lock_guard lock(sockets.mutex);
  sockets.descriptors.insert(fd_.get());
}

Socket& Socket::operator=(Socket other) noexcept {
  std::swap(fd_, other.fd_);
  std::swap(tls_, other.tls_);
  std::swap(state_, other.state_);
  return *this;
}

Fd Socket::release() {
  if (fd_) {
    std::lock_guard lock(OpenSockets::all().mutex);
    OpenSockets::all().descriptors.erase(fd_.get());
  }
  return std::move(fd_);
}

Socket Socket::dial(const Address& address, const TlsKey* key) {
  constexpr int kType = SOCK_STREAM | SOCK_NONBLOCK | SOCK_CLOEXEC;
  Socket socket(Fd(checked(::socket(address.name.ss_family, kType, 0), "cannot open a connection")));
  enable(socket.fd(), IPPROTO_TCP, TCP_NODELAY);
  enable(socket.fd(), SOL_SOCKET, SO_REUSEADDR);  // so that the port it is lent never keeps a store from binding
  if (connect(socket.fd(), reinterpret_cast<const sockaddr*>(&address.name), address.size) && errno != EINPROGRESS) {
    socket.state_ = {true, true, errno};
  }
  if (key) socket.tls_ = key->start(socket.fd(), true);
  return socket;
}

Socket Socket::accept() {
  Fd accepted(accept4(fd(), nullptr, nullptr, SOCK_NONBLOCK | SOCK_CLOEXEC));
  state_.error = accepted ? 0 : errno;
  if (accepted) enable(accepted.get(), IPPROTO_TCP, TCP_NODELAY);
  return Socket(std::move(accepted));
}

size_t Socket::send_with(std::span<const char> bytes, const Fd& file) {
  WithFile parts(bytes);
  cmsghdr* header = CMSG_FIRSTHDR(&parts.message);
  *header = {.cmsg_len = CMSG_LEN(sizeof(int)), .cmsg_level = SOL_SOCKET, .cmsg_type = SCM_RIGHTS};
  const int descriptor = file.get();
  std::memcpy(CMSG_DATA(header), &descriptor, sizeof descriptor);
  const ssize_t sent = sendmsg(fd(), &parts.message, MSG_NOSIGNAL | MSG_DONTWAIT);
  // Files in flight count against the user's limit on descriptors, until their readers take them.
  return sent < 0 && errno == ETOOMANYREFS ? 0 : moved(sent, state_.cannot_send);
}

size_t Socket::receive_with(std::span<char> bytes, std::deque<Fd>& files) {
  if (tls_) return receive(bytes);
  WithFile parts(bytes);
  const size_t size = moved(recvmsg(fd(), &parts.message, MSG_DONTWAIT | MSG_CMSG_CLOEXEC), state_.ended);
  if (!size) return 0;
  int descriptor = -1;
  const cmsghdr* header = CMSG_FIRSTHDR(&parts.message);
  if (header && header->cmsg_type == SCM_RIGHTS) std::memcpy(&descriptor, CMSG_DATA(header), sizeof descriptor);
  if (descriptor >= 0 || parts.message.msg_flags & MSG_CTRUNC) files.emplace_back(descriptor);
  return size;
}

std::optional<char> Socket::peek() {
  char first;
  return moved(recv(fd(), &first, 1, MSG_DONTWAIT | MSG_PEEK), state_.ended) ? std::optional(first) : std::nullopt;
}

size_t Socket::send(std::span<const char> head, std::span<const char> rest) {
  if (tls_) return moved(tls_->send(head, rest), state_.cannot_send);
  constexpr int kFlags = MSG_NOSIGNAL | MSG_DONTWAIT;
  if (rest.empty()) return moved(::send(fd(), head.data(), head.size(), kFlags), state_.cannot_send);
  if (head.size() + rest.size() > kFlat)
    return moved(sendmsg(fd(), Parts(head, rest).get(), kFlags), state_.cannot_send);
  char flat[kFlat];
  return send({flat, std::ranges::copy(rest, std::ranges::copy(head, flat).out).out});
}

size_t Socket::receive(std::span<char> head, std::span<char> rest) {
  if (tls_) return moved(tls_->receive(head, rest), state_.ended);
  if (rest.empty()) return moved(recv(fd(), head.data(), head.size(), MSG_DONTWAIT), state_.ended);
  if (head.size() + rest.size() > kFlat)
    return moved(recvmsg(fd(), Parts(head, rest).get(), MSG_DONTWAIT), state_.ended);
  char flat[kFlat];
  const size_t all = receive({flat, head.size() + rest.size()}), first = std::min(all, head.size());
  std::copy_n(flat, first, head.data());
  std::copy_n(flat + first, all - first, rest.data());
  return all;
}

size_t Socket::moved(ssize_t result, bool& over) {
  if (result > 0) return result;
  if (result < 0 && (errno == EAGAIN || errno == EINTR)) return 0;
  if (result < 0 && !state_.error) state_.error = errno;
  over = true;
  return 0;
}

}  // namespace aiocoll
