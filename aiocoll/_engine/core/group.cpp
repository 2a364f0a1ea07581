#include "core/group.h"

#include <sys/socket.h>

#include <algorithm>

#include "core/engine.h"

namespace aiocoll {
namespace {

constexpr size_t kHistory = 1024;
// Handing a call to the engine's thread and hearing back costs two wake-ups, which only a larger one repays.
constexpr size_t kAttemptBytes = 4 << 20;
constexpr Seconds kAttemptTime = 1e-3;

}  // namespace

Group::Group(Engine& engine, uint64_t id, std::shared_ptr<Port> port, GroupOptions options,
             std::vector<Connection> peers)
    : id(id),
      rank(options.rank),
      size(options.size),
      spin(options.spin),
      engine_(engine),
      port_(std::move(port)),
      peer_timeout_(options.peer_timeout),
      heartbeat_(options.heartbeat),
      peers_(size),
      collective_links_(kCollectives, size, counters_, [this](int peer) { post(peer, Frame::kWake); }),
      mail_links_(kMail, size, counters_, [this](int peer) { post(peer, Frame::kWake); }),
      runner_(collective_links_),
      mailbox_(rank, mail_links_, [this](Op& op) { complete(op); }),
      confirmed_(rank, size) {
  if (options.file) file_ = std::make_unique<SharedFile>(options.file, options.slots);
  for (Connection& connection : peers) {
    Peer& peer = peers_.at(connection.peer);
    ucred owner{};
    socklen_t length = sizeof owner;
    if (connection.file) getsockopt(connection.control.get(), SOL_SOCKET, SO_PEERCRED, &owner, &length);
    peer.channel = Channel(std::move(connection.control), engine.epoll(), Engine::key(id, connection.peer));
    if (connection.file) peer.file = std::make_unique<SharedFile>(connection.file, options.slots);
    for (auto [purpose, links] : {std::pair(kCollectives, &collective_links_), std::pair(kMail, &mail_links_)}) {
      if (peer.file) {
        links->add_shm(connection.peer, *file_, options.slot, *peer.file, connection.slot, owner.pid);
      } else {
        links->add_tcp(connection.peer, std::move(connection.data[purpose]));
      }
    }
  }
}

Group::Visit::Visit(Group& group) : group(group) { group.lock_.lock(); }

Group::Visit::~Visit() {
  const Seconds timer = group.next_timer();
  group.publish();
  const bool changed = group.busy() || group.next_timer() < timer;
  group.lock_.unlock();
  if (changed) group.engine_.wake();
}

// Whatever goes wrong while data moves breaks the group, and never the thread.
template <class Action>
bool Group::guarded(Action action) {
  try {
    return action();
  } catch (const Mismatch& found) {
    mismatch({found.seq}, find({found.seq}), -1);
  } catch (const MailMismatch& found) {
    mismatch({0, found.signature}, found.receive, found.receive->peer);
  } catch (const std::bad_alloc&) {
    break_with("it ran out of memory");
  } catch (const std::exception& error) {
    break_with(error.what());
  }
  return true;
}

bool Group::start(std::unique_ptr<Op> owned) {
  const Call& call = *owned->call;
  Visit visit(*this);
  if (state_ != State::kOpen) throw std::runtime_error("the group is closed, or admit() has replaced it");
  if (call.kind == Call::kSend && mailbox_.full(call.peer)) {
    throw std::length_error(std::to_string(kMaxOffers) + " sends to that rank already wait to be received");
  }
  const uint64_t op_id = owned->id;
  Op& op = *live_.emplace_hint(live_.end(), op_id, std::move(owned))->second;
  ++counters_.started;
  if (fault_) {
    if (diagnosis_ends_ == kNever) end(op, Event::kFailed);
    return false;
  }
  const Seconds deadline = op.started + op.timeout;
  attempting_ = op_id;
  if (call.kind == Call::kCollective) {
    op.seq = ++called_;
    queue_.push_back(&op);
    for (int peer = 0; probes_kept_ && peer < size; ++peer) {
      if (peers_[peer].probe.seq == called_) compare(peer, peers_[peer].probe);
    }
  } else {
    guarded([&] { return mailbox_.add(op), true; });
  }
  if (!leavers_.empty()) check_leavers();
  if (working() && live_.contains(op_id) && (!op.seq || next_collective() == &op)) attempt(op, op.started);
  if (!std::exchange(attempting_, 0)) return true;
  if (working() && live_.contains(op_id)) deadlines_.emplace(deadline, op_id);
  return false;
}

// The caller runs its own op for a bounded time, which for a small one is usually enough.
void Group::attempt(const Op& op, Seconds started) {
  if (std::max(op.in.size(), op.out.size()) > kAttemptBytes) return;
  const bool collective = op.seq;
  const uint64_t op_id = op.id;
  // Behind kernels that have yet to run there is no hurry.
  const Seconds patience = (collective ? held_ : mail_is_slow_) ? 0 : spin;
  (collective ? collective_links_ : mail_links_).set_asleep(false);
  for (Seconds moved_at = started;;) {
    const bool moved = guarded([&] { return collective ? pump_collectives() : mailbox_.advance(); });
    if (!working() || !live_.contains(op_id) || op.ready) return;
    const Seconds time = now();
    if (moved) moved_at = time;
    if (time - started > kAttemptTime || (!moved && time - moved_at >= patience)) {
      mail_is_slow_ |= !collective && !moved;
      return;
    }
    if (!moved) relax(time - moved_at);
  }
}

// The one for the links to work on. Only a GPU's calls may begin before those ahead have ended: its stream orders them.
Op* Group::next_collective() const {
  if (held_ == queue_.size()) return nullptr;
  return !held_ || queue_[held_]->call->ordered ? queue_[held_] : nullptr;
}

bool Group::pump_collectives() {
  if (!next_collective()) return false;
  Op& op = *next_collective();
  if (!runner_.running()) {
    runner_.begin(op);
    collective_stall_ = {};
  }
  const bool moved = runner_.finished() || runner_.advance();
  if (runner_.finished()) {
    runner_.reset();
    complete(op);
  }
  return moved;
}

bool Group::pump() {
  if (!leavers_.empty()) check_leavers();
  if (!working()) return false;
  const bool collectives = guarded([&] { return pump_collectives(); });
  const bool mail = working() && mailbox_.busy() && guarded([&] { return mailbox_.advance(); });
  collective_stall_.note(runner_.running(), collectives);
  mail_stall_.note(mailbox_.busy(), mail);
  return collectives || mail;
}

// The links have done their part.
void Group::complete(Op& op) { op.backend ? hand_over(op) : succeed(op); }

void Group::succeed(Op& op) {
  if (op.seq) {
    queue_.pop_front();
    finished_ = op.seq;
  }
  end(op, op.returning ? Event::kWithdrawn : Event::kDone);
}

void Group::record(Op& op, Event::Kind kind) {
  op.ended = now();
  op.failed = kind != Event::kDone;
  ++(op.failed ? counters_.failed : counters_.completed);
  counters_.busy += op.ended - op.started;
  if (history_.size() < kHistory) history_.emplace_back();
  history_[recorded_++ % kHistory] = op;
}

// Nothing else in the group points to the op or to its arrays by now.
void Group::end(Op& op, Event::Kind kind) {
  std::unique_ptr<Op> owned = std::move(live_.extract(op.id).mapped());
  if (op.ended == kNever) record(op, kind);  // one that puts its message back may have ended before
  if (op.backend && !op.ready) op.backend->withdraw(op);
  const bool succeeded = kind == Event::kDone;
  if (op.id == attempting_ && succeeded && op.blobs.empty() && !op.announced) {
    attempting_ = 0;
    return;
  }
  if (!op.seq && succeeded && op.id != attempting_) mail_is_slow_ = false;
  deadlines_.erase({op.started + op.timeout, op.id});
  const std::shared_ptr<Port> port = std::move(op.port);
  Event event{kind, op.id, -1, succeeded ? std::move(op.blobs) : Blobs{}, op.id == op_at_fault_};
  if (succeeded && op.call->kind == Call::kReceive && !op.backend) event.receive = std::move(owned);
  port->push(std::move(event));
}

const Record* Group::find(CallId call) const {
  const auto fits = [&](const Record& record) {
    return record.seq == call.seq && (call.seq || record.label->signature == call.signature);
  };
  if (!queue_.empty() && call.seq >= queue_.front()->seq && call.seq <= queue_.back()->seq) {
    return queue_[call.seq - queue_.front()->seq];
  }
  for (size_t back = 1; back <= history_.size(); ++back) {
    if (const Record& record = history_[(recorded_ - back) % kHistory]; fits(record)) return &record;
  }
  const auto found = std::ranges::find_if(live_, [&](auto& entry) { return fits(*entry.second); });
  return found == live_.end() ? nullptr : found->second.get();
}

const Record* Group::latest() const {
  const Record* ended = recorded_ ? &history_[(recorded_ - 1) % kHistory] : nullptr;
  const Record* live = live_.empty() ? nullptr : live_.rbegin()->second.get();
  return live && (!ended || live->started > ended->started) ? live : ended;
}

void Group::cancel(uint64_t op_id, const std::shared_ptr<Port>& port) {
  Visit visit(*this);
  if (!working()) return;
  if (const auto found = live_.find(op_id); found != live_.end()) return give_up(*found->second, Fault::kCancel);
  std::optional<Event> event = port->recall(op_id);
  if (!event) return;
  Op& op = *live_.emplace(op_id, std::move(event->receive)).first->second;
  op.port = port;
  op.blobs = std::move(event->blobs);
  put_back(op);
}

void Group::put_back(Op& receive) {
  guarded([&] { return mailbox_.put_back(receive), true; });
}

// A message may have been put back while the loop, which would have passed it on, is blocked. One that is only offered
// is left alone: its receive would then have begun, and its timeout would break the group.
void Group::expire(uint64_t op_id) {
  if (const Call& call = *live_.at(op_id)->call; call.kind == Call::kReceive) {
    guarded([&, peer = call.peer, tag = call.tag] { return mailbox_.rematch(peer, tag, false), true; });
  }
  if (working() && live_.contains(op_id)) give_up(*live_.at(op_id), Fault::kTimeout);
}

void Group::rematch(const Call& receive) {
  Visit visit(*this);
  if (working()) guarded([&] { return mailbox_.rematch(receive.peer, receive.tag), true; });
}

std::vector<Record> Group::history() {
  std::lock_guard lock(lock_);
  std::vector<Record> records = history_;
  for (const auto& [op_id, op] : live_) {
    if (op->ended == kNever) records.push_back(*op);
  }
  std::ranges::sort(records, {}, &Record::started);
  return records;
}

Counters Group::counters() {
  std::lock_guard lock(lock_);
  counters_.pending = live_.size();
  return counters_;
}

void Group::run_timers(Seconds time) {
  while (!deadlines_.empty() && deadlines_.begin()->first <= time) {
    expire(deadlines_.begin()->second);
  }
  if (time >= diagnosis_ends_) conclude();
  if (working()) check_stalls(time);
  if (time >= next_flush_) flush(time);
  if (time >= next_beat_) beat(time);
}

// Tells the engine's thread, which reads without the lock, when this group next needs it.
void Group::publish() {
  const bool busy = working() && (mailbox_.busy() || next_collective());
  if (!runner_.running()) collective_stall_ = {};
  if (!mailbox_.busy()) mail_stall_ = {};
  Seconds timer =
      std::min({diagnosis_ends_, next_beat_, next_flush_, close_by_, collective_stall_.next, mail_stall_.next});
  if (!deadlines_.empty()) timer = std::min(timer, deadlines_.begin()->first);
  if (state_ == State::kClosing && live_.empty() && diagnosis_ends_ == kNever) timer = 0;
  if (busy != busy_.load()) busy_.store(busy);
  if (timer != next_timer_.load()) next_timer_.store(timer);
}

bool Group::service(Seconds time) {
  std::lock_guard lock(lock_);
  if (state_ == State::kClosed) return false;
  collective_links_.set_asleep(false);
  mail_links_.set_asleep(false);
  // Data first: an op that can finish now has not timed out.
  const bool moved = pump();
  if (time >= next_timer()) run_timers(time);
  if (state_ != State::kOpen) advance_close(time);
  publish();
  return moved;
}

bool Group::prepare_to_sleep(std::vector<pollfd>& fds) {
  std::lock_guard lock(lock_);
  collective_links_.set_asleep(!queue_.empty());
  mail_links_.set_asleep(mailbox_.busy());
  const bool moved = pump();
  collective_links_.watch(runner_.waits(), fds);
  if (mailbox_.busy()) mail_links_.watch(mailbox_.waits(), fds);
  publish();
  return moved;
}

}  // namespace aiocoll
