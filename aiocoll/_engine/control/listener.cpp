#include "control/listener.h"

#include <netinet/in.h>
#include <netinet/tcp.h>
#include <poll.h>

namespace aiocoll {

// Each channel has TLS or not. Nobody can open a plain connection for one that has, since its key is then secret.
constexpr char kTlsHandshake = 22;
constexpr Seconds kOpeningTimeout = 30, kCrowdedTimeout = 1, kRetry = 10e-3;
constexpr Seconds kLongestTurn = 2e-3;  // since each key exchange can take as long

Listener::Listener(std::shared_ptr<Poller> poller, Socket socket, char pythons_byte, size_t room)
    : poller_(std::move(poller)), pythons_byte_(pythons_byte), room_(room), socket_(std::move(socket)) {
  // The kernel keeps a connection that has sent nothing, so that few ever wait here.
  const int timeout = kOpeningTimeout;
  setsockopt(socket_.fd(), IPPROTO_TCP, TCP_DEFER_ACCEPT, &timeout, sizeof timeout);
  poller_->watch(socket_, kKey, EPOLLIN | EPOLLET);
}

void Listener::offer_tls(std::shared_ptr<const TlsKey> tls) {
  std::lock_guard lock(mutex_);
  tls_ = std::move(tls);
}

void Listener::close() {
  std::scoped_lock lock(mutex_, python_mutex_);
  poller_->unwatch(socket_);
  for (Caller& caller : callers_) poller_->unwatch(caller.socket);
  callers_.clear();
  for_python_.clear();
  bell_ = Fd();
}

Fd Listener::take() {
  std::lock_guard lock(python_mutex_);
  if (for_python_.empty()) {
    eventfd_t rings;
    eventfd_read(bell_.get(), &rings);
    throw std::system_error(shortage_ ? std::exchange(shortage_, 0) : EAGAIN, std::generic_category());
  }
  Fd taken = for_python_.front().release();
  for_python_.pop_front();
  return taken;
}

Listener::News Listener::poll() {
  std::lock_guard lock(mutex_);
  News news;
  if (!socket_.open()) return news;
  const Seconds timeout = crowded() ? kCrowdedTimeout : kOpeningTimeout;
  callers_.remove_if([&](Caller& caller) { return serve(caller, timeout, news); });
  for (const Seconds end = now() + kLongestTurn; now() < end && !crowded() && waiting();) {
    Caller caller{socket_.accept(), now()};
    if (!caller.socket.open()) break;
    if (!serve(caller, kOpeningTimeout, news)) poller_->watch(callers_.emplace_back(std::move(caller)).socket, kKey);
  }
  if (!callers_.empty()) poller_->remind(callers_.front().since + kOpeningTimeout);
  if (waiting()) {
    const int error = socket_.error();
    if (error == EMFILE || error == ENFILE || error == ENOMEM || error == ENOBUFS) news.shortage = error;
    poller_->remind(now() + (news.shortage || crowded() ? kRetry : 0));
  }
  std::lock_guard python_lock(python_mutex_);
  if ((shortage_ = news.shortage)) eventfd_write(bell_.get(), 1);
  return news;
}

bool Listener::crowded() {
  std::lock_guard lock(python_mutex_);
  return callers_.size() + for_python_.size() >= room_;
}

// Accepting would not tell: Linux looks for a descriptor before it looks for a connection.
bool Listener::waiting() const {
  pollfd ready{socket_.fd(), POLLIN, 0};
  return ::poll(&ready, 1, 0) > 0 && ready.revents & POLLIN;
}

// Says whether it is done with the caller.
bool Listener::serve(Caller& caller, Seconds timeout, News& news) {
  Socket& socket = caller.socket;
  const bool begun = caller.received || socket.tls();
  const std::optional<char> first = begun ? std::nullopt : socket.peek();
  if (first == pythons_byte_) {
    std::lock_guard lock(python_mutex_);
    for_python_.push_back(poller_->unwatch(socket));
    eventfd_write(bell_.get(), 1);
    return true;
  }
  const std::span opening(reinterpret_cast<char*>(&caller.opening), sizeof caller.opening);
  try {
    if (first == kTlsHandshake && tls_) socket.accept_tls(*tls_);
  } catch (const std::system_error&) {  // for want of memory. The peer dials again.
    poller_->unwatch(socket);
    return true;
  }
  if (begun || first) caller.received += socket.receive(opening.subspan(caller.received));
  if (caller.received < opening.size() && !socket.ended() && now() < caller.since + timeout) return false;
  socket = poller_->unwatch(socket);
  if (caller.received == opening.size()) news.opened.push_back(std::move(caller));
  return true;
}

}  // namespace aiocoll
