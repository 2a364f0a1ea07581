#include "control/channel.h"

#include <algorithm>

namespace aiocoll {

constexpr Seconds kFlushRetry = 5e-3;
// A process that is being killed may listen for a moment after its connections have ended.
constexpr Seconds kFirstRedialPause = 100e-6;
// The kernel backs off when it tries a lost packet again, so a fresh attempt finds a mended network sooner.
constexpr Seconds kLeastConnectTimeout = 0.25, kAnswerTimeout = 10;
constexpr size_t kMostReads = 64;  // at a time, so that one peer cannot keep the thread
constexpr uint32_t kDialEvents = EPOLLIN | EPOLLOUT | EPOLLET;

// The dialler presents the shared key as it is, and the other end its complement.
static Key presented_key(Key shared, bool by_dialler) {
  if (!by_dialler) std::ranges::transform(shared, shared.begin(), std::bit_not());
  return shared;
}

Channel::Channel(uint64_t id, std::shared_ptr<Poller> poller, Setup setup)
    : id(id),
      peer_key(presented_key(setup.key, !setup.dials)),
      own_key_(presented_key(setup.key, setup.dials)),
      poller_(std::move(poller)),
      address_(setup.address),
      dials_(setup.dials),
      tls_(std::move(setup.tls)),
      socket_(std::move(setup.socket)) {
  poller_->watch(socket_, id);
}

void Channel::post(uint64_t group, Frame kind, std::string_view body, bool now, std::shared_ptr<const Fd> file) {
  std::lock_guard lock(mutex_);
  if (contact_ == Contact::kDead) return;
  // A frame that only waits to be flushed does not make the peer one that is not reading.
  if ((kind <= Frame::kStalled && stuck_) || (kind == Frame::kStatus && saves_room())) return;
  stream_.post(group, kind, body, std::move(file));
  if (now) flush();
}

void Channel::flush() {
  stream_.flush(socket_);
  if (!address_) stream_.acknowledge(stream_.sent());
  stuck_ = stream_.backlog();
  // If sending has failed, reading reports the end, after whatever the peer said last.
  if (stuck_ && socket_.open() && !socket_.cannot_send()) poller_->remind(now() + kFlushRetry);
}

void Channel::open_link(uint64_t group, LinkId link) {
  if (!dials_) return post(group, Frame::kLink, encode(link), true);
  std::lock_guard lock(mutex_);
  if (address_ && contact_ != Contact::kDead) dial({Opening::kLink, own_key_, link, {}, group});
}

void Channel::limit_heartbeat(Seconds interval) {
  std::lock_guard lock(mutex_);
  heartbeat_ = std::min(heartbeat_, interval);
}

void Channel::limit_silence(Seconds timeout) {
  std::lock_guard lock(mutex_);
  timeout_ = std::min(timeout_, timeout);
}

Seconds Channel::heartbeat() {
  std::lock_guard lock(mutex_);
  return heartbeat_;
}

Contact Channel::contact() {
  std::lock_guard lock(mutex_);
  return contact_;
}

Seconds Channel::silence() {
  std::lock_guard lock(mutex_);
  return std::max(0.0, now() - heard_);
}

bool Channel::due(Seconds time) {
  std::lock_guard lock(mutex_);
  if (stuck_ || time >= next_redial_) return true;
  poller_->remind(next_redial_);
  return false;
}

Channel::News Channel::poll() {
  std::lock_guard lock(mutex_);
  News news;
  advance(news);
  return news;
}

Channel::News Channel::beat(Seconds late) {
  std::lock_guard lock(mutex_);
  News news;
  if (contact_ == Contact::kDead) return news;
  ++unanswered_beats_;
  if (!stuck_ && !saves_room()) stream_.post(0, Frame::kHeartbeat, encode(stream_.received()));
  flush();
  retry_links(late, news);
  // While this process was itself stopped, as by Ctrl-Z, the peer's silence proved nothing. Before that, it did.
  if (contact_ < Contact::kSilent) heard_ = std::max(heard_, std::min(now(), heard_ + late));
  if (now() - heard_ <= kQuietShare * timeout_) {
    if (contact_ == Contact::kQuiet) set_contact(Contact::kHeard, news);
    if (const Dial* last = redialling(); last && next_redial_ == kNever && now() - last->started > kAnswerTimeout) {
      drop_redial();
    }
    return news;
  }
  if (address_ && next_redial_ == kNever) next_redial_ = now();
  advance(news);
  const Seconds silence = now() - heard_;
  if (contact_ < Contact::kSilent && silence > kQuietShare * timeout_) {
    set_contact(silence > timeout_ ? Contact::kSilent : Contact::kQuiet, news);
  }
  return news;
}

Channel::News Channel::resume(const Opening& opening, Socket socket) {
  std::lock_guard lock(mutex_);
  News news;
  advance(news);
  if (!address_ || contact_ == Contact::kDead) return news;
  if (dials_) {  // a knock: the peer does not hear this end, though this end may hear it
    if (!redialling()) start_redial();
    return news;
  }
  drop_redial();
  socket.send(encode(stream_.kept_from()));
  adopt(std::move(socket), opening.kind, opening.position, news);
  return news;
}

void Channel::advance(News& news) {
  read(news);
  for (auto at = dials_out_.begin(); at != dials_out_.end();) {
    const bool over = advance_dial(*at, news);
    if (over) poller_->unwatch(at->socket);
    at = over ? dials_out_.erase(at) : std::next(at);
  }
  if (contact_ == Contact::kDead) return close();
  if (next_redial_ != kNever) redial(now());
  if (stuck_) flush();
}

void Channel::read(News& news) {
  try {
    for (size_t reads = 0; reads < kMostReads && socket_.open() && stream_.fill(socket_); ++reads) {
      heard_ = now();
      unanswered_beats_ = 0;
      set_contact(Contact::kHeard, news);
      next_redial_ = kNever;  // an attempt under way goes on, since the peer may already have taken it
      redial_pause_ = 0;
      while (std::optional<Message> message = stream_.next()) {
        if (message->kind == Frame::kHeartbeat) {
          // An attempt has told the peer where the stream will resume.
          if (!redialling()) stream_.acknowledge(decode<uint64_t>(message->body));
        } else {
          news.messages.push_back(std::move(*message));
        }
      }
      if (stream_.drained()) break;  // if anything is left, the poller says so
    }
  } catch (const ProtocolError&) {
    return set_contact(Contact::kDead, news);  // nothing more from it can be trusted
  }
  if (!socket_.ended()) return;
  end_ = poller_->unwatch(socket_).error();
  if (end_ == EPIPE) end_ = 0;  // which comes first only if the peer had closed its end
  if (!address_) return set_contact(Contact::kDead, news);
  heard_ = std::min(heard_, next_redial_ = now());
}

void Channel::dial(Opening opening) {
  Dial& dial = dials_out_.emplace_back(Socket::dial(*address_, tls_.get()), opening, now());
  poller_->watch(dial.socket, id, kDialEvents);
}

// Says whether it is over.
bool Channel::advance_dial(Dial& dial, News& news) {
  Socket& socket = dial.socket;
  const Opening& opening = dial.opening;
  if (!dial.sent && !socket.cannot_send()) {
    dial.sent = socket.send({reinterpret_cast<const char*>(&opening), sizeof opening}) == sizeof opening;
  }
  if (!dial.is_redial()) {
    if (dial.sent)
      news.messages.push_back({opening.group, Frame::kLink, encode(opening.link), Fd(), poller_->unwatch(socket)});
    return dial.sent;
  }
  uint64_t answer = 0;
  const size_t got = dial.sent ? socket.receive({reinterpret_cast<char*>(&answer), sizeof answer}) : 0;
  const bool answered = got == sizeof answer, refused = socket.error() == ECONNREFUSED;
  if (answered && answer != kUnknown && dials_) {
    adopt(poller_->unwatch(socket), opening.kind, answer, news);
  } else if (refused || answered || socket.error() == Tls::kForged) {
    // A firewall can reset and refuse, but only the process's own kernel closes its connection in good order.
    set_contact(refused && !socket_.open() && !end_ ? Contact::kDead : Contact::kRefused, news);
  }
  return got || socket.cannot_send() || socket.ended();
}

// A firewall may bar new connections and leave the old ones alone. That is a bad link like any other.
void Channel::retry_links(Seconds late, News& news) {
  const Seconds time = now();
  barred_ = false;
  for (Dial& dial : dials_out_) {
    if (dial.is_redial()) continue;
    dial.wanted = std::min(time, dial.wanted + late);
    barred_ |= time - dial.wanted > timeout_;
    const Seconds least = dial.connected() ? kAnswerTimeout : kLeastConnectTimeout;
    const Seconds timeout = std::clamp((dial.started - dial.wanted) / 2, least, kAnswerTimeout);
    if (!dial.socket.cannot_send() && time - dial.started <= timeout) continue;
    poller_->unwatch(dial.socket);
    dial.started = time;
    try {
      poller_->watch(dial.socket = Socket::dial(*address_, tls_.get()), id, kDialEvents);
    } catch (const std::system_error&) {  // for want of a descriptor, which may be free next time
    }
  }
  if (barred_) set_contact(Contact::kRefused, news);
}

void Channel::redial(Seconds time) {
  if (time >= next_redial_) {
    redial_pause_ = std::min(heartbeat_, std::max(kFirstRedialPause, 2 * redial_pause_));
    const Dial* last = redialling();
    const Seconds timeout = last && last->connected() ? kAnswerTimeout : std::max(kLeastConnectTimeout, heartbeat_);
    if (!last || time - last->started > timeout) start_redial();
    next_redial_ = time + redial_pause_;
  }
  poller_->remind(next_redial_);
}

const Channel::Dial* Channel::redialling() const {
  const auto found = std::ranges::find_if(dials_out_, &Dial::is_redial);
  return found == dials_out_.end() ? nullptr : &*found;
}

void Channel::start_redial() {
  drop_redial();
  try {
    dial({socket_.open() ? Opening::kAfterSilence : Opening::kAfterEnd, own_key_, {}, {}, 0, stream_.kept_from()});
  } catch (const std::system_error&) {  // for want of a descriptor, which may be free next time
  }
}

void Channel::drop_redial() {
  for (Dial& dial : dials_out_) {
    if (dial.is_redial()) poller_->unwatch(dial.socket);
  }
  std::erase_if(dials_out_, std::mem_fn(&Dial::is_redial));
}

// After a mere silence the groups' links may well be whole. The peer closes the old socket as it takes the new one.
void Channel::adopt(Socket socket, Opening::Kind why, uint64_t theirs, News& news) {
  if (why == Opening::kAfterEnd || (!socket_.open() && end_)) news.reset = socket_.open() ? ECONNRESET : end_;
  poller_->unwatch(socket_);
  try {
    stream_.restart(theirs);
    poller_->watch(socket_ = std::move(socket), id);
  } catch (const std::exception&) {
    return set_contact(Contact::kDead, news);
  }
  next_redial_ = kNever;
  redial_pause_ = 0;
  heard_ = now();
  set_contact(Contact::kHeard, news);
  flush();
}

void Channel::set_contact(Contact contact, News& news) {
  if (barred_) contact = std::max(contact, Contact::kRefused);
  if (contact_ != Contact::kDead) news.contact_changed |= std::exchange(contact_, contact) != contact;
}

void Channel::close() {
  poller_->unwatch(socket_);
  for (Dial& dial : dials_out_) poller_->unwatch(dial.socket);
  dials_out_.clear();
  stream_ = {};
  stuck_ = false;
  next_redial_ = kNever;
}

}  // namespace aiocoll
