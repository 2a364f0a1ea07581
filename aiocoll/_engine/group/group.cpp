#include "group/group.h"

#include <algorithm>

namespace aiocoll {

constexpr Seconds kLeastLinger = 1;  // the least time that the peers get to read a goodbye
// On closing. Ranks that wait for different keys would otherwise hold each other up for the whole timeout.
constexpr Seconds kLongestKeyWait = 1;

Group::Group(uint64_t id, std::shared_ptr<GroupEventQueue> events, GroupOptions options)
    : id(id),
      key(options.key),
      rank(options.rank),
      size(options.channels.size()),
      pacing(options.pacing),
      poller_(std::move(options.poller)),
      events_{std::move(events), id},
      peers_(key, rank, options.channels),
      formation_(peers_, events_, std::move(options.greeting)),
      scheduler_(ops_, peers_, options.transports, options.latency),
      faults_(ops_, peers_, scheduler_, events_, options.peer_timeout),
      detector_(peers_, scheduler_, faults_, events_, options.peer_timeout, [this] { return advance_calls(); }) {
  for (const auto& channel : options.channels) {
    if (channel) channel->limit_heartbeat(options.heartbeat);
  }
}

Group::CallerLock::~CallerLock() {
  if (lease && *lease != group.leased_until()) group.leased_until_ = *lease;
  const Alert alert = group.publish(lease.has_value());
  group.lock_.unlock();
  group.alert_engine(alert);
}

// Tells the engine's thread, which reads without the lock, when this group next needs it. Calls that have been
// `stirred` may wait for other things than when the group was parked.
Group::Alert Group::publish(bool stirred) {
  const bool busy = faults_.working() && scheduler_.busy();
  Seconds timer = std::min({ops_.next_deadline(), scheduler_.next_stall_check(), faults_.diagnosis_ends(), close_by_});
  if (detector_.report_due()) timer = 0;
  if (state_ != State::kOpen)
    timer = state_ == State::kClosed ? kClosed : may_leave() ? 0 : std::min(timer, withdraw_by_);
  const Seconds last_timer = next_timer(), lease = leased_until();
  if (busy != busy_.load()) busy_.store(busy);
  if (timer != last_timer) next_timer_.store(timer);
  if (parked_until_) {
    if (!(busy && stirred) && timer >= *parked_until_) return Alert::kNone;
    parked_until_.reset();
    return Alert::kSummon;
  }
  // It looks at a group that is not parked by the end of any lease.
  return (lease ? timer < std::min(last_timer, lease) : busy || timer < last_timer) ? Alert::kWake : Alert::kNone;
}

void Group::alert_engine(Alert alert) {
  if (alert != Alert::kNone) alert == Alert::kSummon ? poller_->summon(id) : poller_->wake();
}

std::unique_ptr<Op> Group::start(std::unique_ptr<Op> owned, Caller caller) {
  CallerLock lock(*this);
  if (state_ != State::kOpen) throw Closed("the group is closed, or admit() has replaced it");
  scheduler_.check_room(*owned);
  Op& op = ops_.add(std::move(owned));
  if (faults_.broken()) {
    faults_.diagnosing() ? faults_.hurry(op.started + op.timeout) : ops_.end(op, Completion::kFailed);
    return nullptr;
  }
  const uint64_t op_id = op.id;  // any of the next steps may end the op
  const bool is_message = op.call->kind != Call::kCollective, is_keyed = op.keyed();
  Seconds time = op.started;
  ops_.begin_attempt(op);
  faults_.guarded([&] { scheduler_.add(op); });
  detector_.check_leavers();
  if (faults_.working())
    faults_.guarded([&] { time = scheduler_.attempt(op_id, caller.may_spin ? pacing.hold : 0, pacing.grace, time); });
  owned = ops_.end_attempt();
  if (!owned && ops_.live(op_id)) {
    faults_.working() ? ops_.set_deadline(op) : faults_.hurry(op.started + op.timeout);
    op.left_at = time;
    if (!caller.waits) ops_.leave_running(op);
    // Ending the lease would park the group, and the confirmation would then have to wake the engine's thread.
    if (op.handed_over() && !scheduler_.busy()) return lock.lease.reset(), nullptr;
  } else if (is_message ? !scheduler_.mailbox().busy() : !is_keyed || !scheduler_.has_keyed_work()) {
    if (owned) lock.lease.reset();
    return owned;
  } else {
    caller.waits = caller.has_loop && !ops_.any_left_running();
  }
  moved_at_.store(time, std::memory_order_relaxed);
  if (caller.waits && pacing.hold) lock.lease = lease_after_start(op_id, is_keyed, time);
  return owned;
}

// A start moves only its own call, or all the keyed ones. So it renews the lease only if earlier calls lose nothing by
// that, or a run of starts could hold them up for good.
Seconds Group::lease_after_start(uint64_t op_id, bool is_keyed, Seconds time) {
  const bool had_calls = busy();  // as last published
  if (!scheduler_.busy() || scheduler_.moves_bulk()) return 0;
  if (had_calls && !is_neglected(time)) return leased_until();
  if (is_keyed)
    return had_calls && (scheduler_.next_collective() || scheduler_.mailbox().busy()) && advance_calls()
               ? 0
               : time + kLease;
  const Op* collective = scheduler_.next_collective();
  return had_calls && ((collective && collective->id != op_id) || advance_calls()) ? 0 : time + kLease;
}

void Group::end_lease() {
  CallerLock lock(*this);
  ops_.note_visit(now());
  if (!leased_until()) lock.lease.reset();
}

void Group::note_visit() {
  std::lock_guard lock(lock_);
  ops_.note_visit(now());
}

Polled Group::poll(Seconds idle, Seconds stop) {
  if (!pacing.hold || !busy()) return Polled::kNoMore;
  CallerLock lock(*this);
  const auto may_move = [&] { return faults_.working() && scheduler_.busy() && !scheduler_.moves_bulk(); };
  const Seconds began = now();
  ops_.note_visit(began);
  if (!may_move()) return lock.lease.reset(), Polled::kNoMore;
  scheduler_.set_asleep(false);
  const uint64_t ended = ops_.ended();
  for (Seconds before = began, offered_at = 0;;) {
    const bool moved = advance_calls();
    const Seconds time = now();
    if (moved) note_movement(before, time);
    const Seconds waited = time - moved_at();
    if (moved ? scheduler_.moves_bulk() : waited > poll_window_.seconds()) return Polled::kNoMore;
    const bool bored = !moved && std::min(waited, time - began) >= idle;
    if (const bool one_ended = ops_.ended() != ended;
        one_ended || bored || time >= stop || lock_.wanted() || !may_move()) {
      // The caller may now go and compute, in the belief that its other calls go on.
      if (!one_ended || !ops_.any_left_running()) lock.lease = time + kLease;
      return !may_move() ? Polled::kNoMore : one_ended && time < stop ? Polled::kOneEnded : Polled::kNotYet;
    }
    if (!moved && relax(std::min(waited, time - offered_at), pacing.grace)) offered_at = time;
    before = time;
  }
}

void Group::note_movement(Seconds began, Seconds ended) {
  poll_window_.note_wait(began - moved_at());
  moved_at_.store(ended, std::memory_order_relaxed);
}

void Group::cancel(uint64_t op_id, const std::shared_ptr<Completion>& completion) {
  CallerLock lock(*this);
  if (!faults_.working()) return faults_.hurry(now());
  if (Op* op = ops_.live(op_id)) return faults_.give_up(*op, Fault::kCancel);
  if (const Op* op = completion->op(); completion->state() == Completion::kSucceeded && op && op->keyed())
    faults_.guarded([&] { scheduler_.retire_key(*op); });
  if (completion->can_reopen()) faults_.guarded([&] { scheduler_.mailbox().put_back(ops_.revive(completion)); });
}

void Group::resume(uint64_t op_id) {
  CallerLock lock(*this);
  Op* op = ops_.live(op_id);
  if (!op || op->phase != Op::Phase::kHeld) return;
  op->phase = Op::Phase::kWithEngine;
  if (faults_.working()) faults_.guarded([&] { scheduler_.attempt(op_id, 0, 0, now()); });
}

void Group::reject(uint64_t op_id) {
  CallerLock lock(*this);
  if (Op* op = ops_.live(op_id); op && faults_.working()) faults_.give_up(*op, Fault::kMismatch);
}

void Group::release(std::span<const uint64_t> op_ids, bool caller_waits) {
  CallerLock lock(*this);
  for (uint64_t op_id : op_ids) {
    Op* op = ops_.live(op_id);
    if (!op || op->phase != Op::Phase::kWithBackend) continue;
    op->phase = Op::Phase::kReleased;
    if (faults_.diagnosing()) continue;
    faults_.broken() ? ops_.end(*op, Completion::kFailed) : scheduler_.release(*op);
  }
  faults_.guarded([&] { scheduler_.advance_confirmations(); });
  if (!scheduler_.busy()) return lock.lease.reset();
  if (!scheduler_.awaits_confirmations()) return;
  const Seconds time = now();
  moved_at_.store(time, std::memory_order_relaxed);
  if (caller_waits && pacing.hold) lock.lease = time + kLease;
}

void Group::release_all() {
  CallerLock lock(*this);
  if (faults_.fault()) ops_.end_if(Completion::kFailed, [](const Op&) { return true; });
}

void Group::rematch(const Call& receive) {
  CallerLock lock(*this);
  if (faults_.working()) faults_.guarded([&] { scheduler_.mailbox().rematch(receive.peer, receive.tag); });
}

std::map<int, uint64_t> Group::seal(bool sealed) {
  CallerLock lock(*this);
  Mailbox& mailbox = scheduler_.mailbox();
  mailbox.seal(sealed);
  std::map<int, uint64_t> sent;
  for (int peer = 0; peer < size; ++peer) {
    if (const uint64_t messages = mailbox.sent_to(peer)) sent.emplace(peer, messages);
  }
  return sent;
}

bool Group::drain(const std::map<int, uint64_t>& sent) {
  CallerLock lock(*this);
  if (!faults_.working()) return true;
  Mailbox& mailbox = scheduler_.mailbox();
  for (const auto& [peer, messages] : sent) mailbox.expect(peer, messages);
  return !mailbox.copying() && std::ranges::all_of(sent, [&](const auto& each) { return mailbox.drained(each.first); });
}

void Group::inherit(Group& predecessor, const std::vector<int>& ranks) {
  Mailbox::Unreceived messages;
  {
    std::lock_guard lock(predecessor.lock_);
    messages = predecessor.scheduler_.mailbox().bequeath();
  }
  CallerLock lock(*this);
  if (faults_.working()) scheduler_.mailbox().inherit(std::move(messages), ranks);
}

void Group::post_note(const std::vector<int>& peers, std::string_view note) {
  if (note.size() > kMaxFrame) throw std::length_error("a note is too large");
  std::lock_guard lock(lock_);
  for (int peer : peers) peers_.post(peer, Frame::kNote, note);
}

std::vector<std::shared_ptr<Channel>> Group::channels() {
  std::lock_guard lock(lock_);
  std::vector<std::shared_ptr<Channel>> channels;
  for (int peer = 0; peer < size; ++peer) channels.push_back(peers_.channel(peer));
  return channels;
}

std::vector<Status> Group::survey(const std::vector<int>& ranks) {
  std::lock_guard lock(lock_);
  std::vector<Status> statuses;
  for (const int peer : ranks) statuses.push_back(faults_.status_of(peer));
  return statuses;
}

void Group::abort(std::string reason) {
  CallerLock lock(*this);
  faults_.break_with(std::move(reason));
  faults_.hurry(now());
}

void Group::expel(std::vector<Sighting> verdicts) {
  CallerLock lock(*this);
  detector_.expel(std::move(verdicts));
}

std::vector<int> Group::awaited() {
  std::lock_guard lock(lock_);
  return formation_.awaited();
}

void Group::flag_faults_at(volatile int* flag) {
  std::lock_guard lock(lock_);
  faults_.flag_at(flag);
}

size_t Group::unreceived(int peer) {
  std::lock_guard lock(lock_);
  return scheduler_.mailbox().waiting_from(peer);
}

bool Group::working() {
  std::lock_guard lock(lock_);
  return faults_.working();
}

std::shared_ptr<const Fault> Group::fault() {
  std::lock_guard lock(lock_);
  return faults_.fault();
}

std::vector<Record> Group::history(bool ended_too) {
  std::lock_guard lock(lock_);
  scheduler_.note_missing();
  return ops_.history(ended_too);
}

std::pair<OpCounts, TrafficByTransport> Group::counters() {
  std::lock_guard lock(lock_);
  return std::pair(ops_.counts(), scheduler_.traffic());
}

bool Group::service(Seconds time) {
  std::lock_guard lock(lock_);
  if (state_ == State::kClosed) return false;
  parked_until_.reset();
  scheduler_.set_asleep(false);
  if (const Seconds lease = leased_until(); lease && time >= lease) ops_.note_visit(time);
  // Data first: an op that can finish now has not timed out.
  const bool moved = advance_calls();
  if (moved) note_movement(time, now());
  if (time >= next_timer()) run_timers(time);
  if (state_ != State::kOpen) advance_close(time);
  publish(true);
  return moved;
}

std::optional<Seconds> Group::park() {
  std::lock_guard lock(lock_);
  const Seconds time = now();
  if (time < leased_until()) return {};
  leased_until_ = 0;
  parked_until_.reset();
  scheduler_.set_asleep(true);
  const bool moved = busy() && advance_calls();
  if (moved) {
    note_movement(time, now());
  } else if (faults_.working()) {
    faults_.guarded(
        [&] { std::ranges::for_each(scheduler_.watched(), [&](auto& fd) { poller_->summon_when_ready(fd, id); }); });
  }
  if (state_ != State::kOpen) advance_close(time);
  publish(true);
  if (!moved) parked_until_ = next_timer();
  return parked_until_;
}

// Moves data, unless it needs a rank that has left. Says whether anything moved.
bool Group::advance_calls() {
  detector_.check_leavers();
  if (!faults_.working()) return false;
  bool collectives = true, keyed = scheduler_.has_keyed_work(), mail = true;  // breaking the group counts as moving
  bool confirmed = scheduler_.awaits_confirmations();
  faults_.guarded([&] { collectives = scheduler_.advance_collectives(); });
  if (keyed) faults_.guarded([&] { keyed = scheduler_.advance_keyed(); });
  faults_.guarded([&] { mail = scheduler_.advance_mail(); });
  if (confirmed) faults_.guarded([&] { confirmed = scheduler_.advance_confirmations(); });
  scheduler_.note_stalls(collectives, keyed, mail, confirmed);
  return collectives || keyed || mail || confirmed;
}

void Group::run_timers(Seconds time) {
  while (Op* op = ops_.overdue(time)) expire(*op);
  if (time >= faults_.diagnosis_ends()) faults_.conclude();
  if (faults_.working()) detector_.check_stalls(time);
  if (detector_.report_due()) detector_.report();
}

// A message may have been put back while the loop, which would have passed it on, is blocked. One that is only offered
// is left alone: a backend's receive would then have begun, and its timeout would break the group.
void Group::expire(Op& op) {
  const uint64_t op_id = op.id;
  if (op.call->kind == Call::kReceive)
    faults_.guarded([&] { scheduler_.mailbox().rematch(op.peer, op.call->tag, false); });
  if (faults_.working() && ops_.live(op_id)) faults_.give_up(op, Fault::kTimeout);
}

void Group::begin() {
  std::lock_guard lock(lock_);
  formation_.begin();
  for (int peer = 0; peer < size; ++peer) {
    if (peer != rank) detector_.on_contact(peer, peers_.channel(peer)->contact());
  }
  after_news();
}

// An idle group says nothing.
void Group::beat() {
  std::lock_guard lock(lock_);
  if (peers_.leaving()) return;
  const OpCounts counts = ops_.counts();
  if (std::exchange(told_of_, counts.started - counts.pending) != counts.started) {
    peers_.tell_all(Frame::kStatus, encode(scheduler_.status(nullptr)), false);
  }
  detector_.beat();
  alert_engine(publish(false));
}

void Group::on_contact(Channel& channel, std::optional<int> reset) {
  std::lock_guard lock(lock_);
  const int peer = peers_.rank_of(channel);
  if (peer < 0) return;
  detector_.on_contact(peer, channel.contact());
  if (reset && peers_.talking(peer)) detector_.on_link_down(peer, *reset);
  after_news();
}

// Nothing shows which group a connection is for until it is accepted.
void Group::on_shortage(int error) {
  std::lock_guard lock(lock_);
  if (!faults_.working() || !scheduler_.awaits_connection()) return;
  faults_.fail_on_resource_error(std::system_error(error, std::generic_category(), "cannot accept a connection"));
  after_news();
}

void Group::on_message(const Channel& channel, Message message) {
  std::lock_guard lock(lock_);
  const int peer = peers_.rank_of(channel);
  // A link can come after the end of a peer that has left, and still hold what it sent.
  if (peer < 0 || (!peers_.talking(peer) && message.kind != Frame::kLink)) return;
  try {
    if (!peers_.leaving()) {
      on_frame(peer, message);
    } else if (message.kind == Frame::kGoodbye || message.kind == Frame::kHangUp) {
      peers_.hang_up(peer);
    }
  } catch (const ProtocolError&) {
    detector_.on_death(peer);  // nothing more from it can be trusted
  }
  after_news();
}

void Group::after_news() {
  if (state_ != State::kOpen) advance_close(now());
  alert_engine(publish(true));
}

void Group::attach(int from, Message& message) {
  const auto link = decode<LinkId>(message.body);
  if (link.purpose >= kPurposes) throw ProtocolError("a link has no known purpose");
  if (!faults_.working()) return;
  faults_.guarded([&] {
    if (message.kind == Frame::kFile && !message.file) throw std::system_error(EMFILE, std::generic_category());
    LinkHandoff handoff{link.strand, std::move(message.file), std::move(message.socket)};
    scheduler_.links(static_cast<Purpose>(link.purpose)).attach(from, std::move(handoff));
  });
}

void Group::on_frame(int from, Message& message) {
  const std::string_view body = message.body;
  switch (message.kind) {
    case Frame::kWake:
      if (faults_.working()) faults_.guarded([&] { scheduler_.make_room_for(from); });
      return;
    case Frame::kStatus: {
      const auto status = decode<Status>(body);
      peers_.update(from, status, false);
      // Ranks that only send wait for nothing, and would otherwise not find a mismatch until a later call.
      return faults_.guarded([&] { scheduler_.check_against_own({status.last.seq, status.last.signature}); });
    }
    case Frame::kStalled:
      return faults_.guarded([&, call = decode<CallId>(body)] { scheduler_.compare(from, call); });
    case Frame::kGreeting:
      if (!formation_.greeted(from)) detector_.on_greeting(from);
      return formation_.on_greeting(from, body);
    case Frame::kFormed:
      return formation_.on_formed(from);
    case Frame::kLink:
    case Frame::kFile:
      return attach(from, message);
    case Frame::kLinkDown:
      return detector_.on_link_down(from, decode<int32_t>(body));
    case Frame::kQuery:
      return peers_.post(from, Frame::kAnswer, faults_.answer(decode<Query>(body)));
    case Frame::kAnswer:
      return faults_.hear_answer(from, body);
    case Frame::kFault:
      return detector_.on_fault(decode<Fault>(body));
    case Frame::kReport:
      return detector_.on_report(from, body);
    case Frame::kGoodbye:
      return detector_.on_goodbye(from, decode<Goodbye>(body));
    case Frame::kSent:
    case Frame::kReceived:
      return scheduler_.hear_confirmation(from, message.kind);
    case Frame::kNote:
      return events_.emit(events::NoteReceived{from, std::move(message.body)});
    default:
      throw ProtocolError("a frame makes no sense");
  }
}

void Group::close(Seconds timeout, Seconds linger) {
  CallerLock lock(*this);
  state_ = std::max(state_, State::kClosing);
  if (faults_.working()) {  // no peer needs a probe, and whoever waits in one must hear of a new group at once
    ops_.end_if(Completion::kWithdrawn,
                [&](const Op& op) { return op.call->kind == Call::kProbe && scheduler_.mailbox().withdraw(op); });
  }
  deliver_by_ = std::min(deliver_by_, now() + linger);
  close_by_ = std::min(close_by_, now() + (state_ == State::kClosing ? timeout : std::max(linger, kLeastLinger)));
  if (state_ == State::kClosing) withdraw_by_ = std::min({withdraw_by_, close_by_, now() + kLongestKeyWait});
  faults_.hurry(close_by_);
}

void Group::advance_close(Seconds time) {
  Mailbox& mailbox = scheduler_.mailbox();
  if (time >= withdraw_by_) {
    withdraw_by_ = kNever;
    if (faults_.working()) faults_.guarded([&] { scheduler_.withdraw_unmet(); });
  }
  // Copies within this rank wait for nobody, and are no reason to break the group.
  if (state_ == State::kClosing && time >= close_by_ && !mailbox.copying()) {
    close_by_ = kNever;
    if (faults_.working()) ops_.end_if(Completion::kWithdrawn, [&](const Op& op) { return mailbox.withdraw(op); });
    if (!is_settled()) faults_.break_with("it closed the group with calls unfinished");
  }
  if (may_leave()) {
    faults_.tell_peers();  // first, or a peer that has yet to hear of the fault would blame this rank for leaving
    peers_.tell_all(Frame::kStatus, encode(scheduler_.status(nullptr)), false);
    for (int peer = 0; peer < size; ++peer) {
      peers_.post(peer, Frame::kGoodbye, encode(scheduler_.goodbye(peer)));
      if (!peers_.present(peer) || !formation_.greeted(peer)) peers_.hang_up(peer);
    }
    // What this rank has sent may be held up by an outage, and would be lost with its sockets.
    close_by_ = std::max(time + kLeastLinger, faults_.working() ? deliver_by_ : 0);
    scheduler_.halt();
    peers_.leave();
    state_ = State::kLeaving;
  }
  if (state_ != State::kLeaving || (time < close_by_ && peers_.may_yet_hang_up())) return;
  scheduler_.close();
  peers_.close();
  state_ = State::kClosed;
  events_.emit(events::Closed{});
}

}  // namespace aiocoll
