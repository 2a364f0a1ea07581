#include "core/group.h"

#include <algorithm>

namespace aiocoll {

constexpr Seconds kLinger = 1;

Group::Group(uint64_t id, std::shared_ptr<EventQueue> queue, GroupOptions options)
    : id(id),
      rank(options.rank),
      size(options.controls.size() + 1),
      spin(options.spin),
      wake_engine_(std::move(options.wake)),
      queue_(std::move(queue)),
      peers_(rank, size),
      scheduler_(ops_, peers_, options.transports),
      faults_(ops_, peers_, scheduler_, [this] { queue_->push({Event::kBroken, this->id}); }),
      detector_(
          peers_, scheduler_, faults_, options.timing, [this] { return advance_calls(); },
          [this](int gone, Presence presence) {
            queue_->push({Event::kGone, this->id, gone, {}, static_cast<int>(presence)});
          }) {
  for (auto& [peer, own] : options.controls) peers_.connect(peer, std::move(own), options.epoll, key(id, peer));
}

Group::Visit::~Visit() {
  const Seconds timer = group.next_timer();
  group.publish();
  const bool changed = group.busy() || group.next_timer() < timer;
  group.lock_.unlock();
  if (changed) group.wake_engine_();
}

// Tells the engine's thread, which reads without the lock, when this group next needs it.
void Group::publish() {
  const bool busy = faults_.working() && scheduler_.busy();
  Seconds timer = std::min({ops_.next_deadline(), peers_.next_flush(), scheduler_.next_stall_check(),
                            faults_.diagnosis_ends(), detector_.next_beat(), close_by_});
  if (state_ != State::kOpen) timer = state_ == State::kClosed ? kNever : may_leave() ? 0 : timer;
  if (busy != busy_.load()) busy_.store(busy);
  if (timer != next_timer_.load()) next_timer_.store(timer);
}

Seconds Group::start(std::unique_ptr<Op> owned) {
  Visit visit(*this);
  if (state_ != State::kOpen) throw std::runtime_error("the group is closed, or admit() has replaced it");
  if (owned->call->kind == Call::kSend && scheduler_.mailbox().full(owned->peer)) {
    throw std::length_error(std::to_string(kMaxOffers) + " sends to that rank already wait to be received");
  }
  Op& op = ops_.add(std::move(owned));
  if (faults_.broken()) {
    if (!faults_.diagnosing()) ops_.end(op, Event::kFailed);
    return kNever;
  }
  const uint64_t op_id = op.id;  // any of the next steps may end the op
  ops_.begin_attempt(op);
  faults_.guarded([&] { scheduler_.add(op); });
  detector_.check_leavers();
  if (faults_.working()) faults_.guarded([&] { scheduler_.attempt(op_id, spin); });
  if (ops_.end_attempt()) return ops_.last_end();
  if (faults_.working() && ops_.live(op_id)) ops_.set_deadline(op);
  return kNever;
}

void Group::cancel(uint64_t op_id, const std::shared_ptr<EventQueue>& queue) {
  Visit visit(*this);
  if (!faults_.working()) return;
  if (Op* op = ops_.live(op_id)) return faults_.give_up(*op, Fault::kCancel);
  if (Op* receive = ops_.revive(op_id, queue)) faults_.guarded([&] { scheduler_.mailbox().put_back(*receive); });
}

void Group::reject(uint64_t op_id) {
  Visit visit(*this);
  if (Op* op = ops_.live(op_id); op && faults_.working()) faults_.give_up(*op, Fault::kMismatch);
}

void Group::release(const std::vector<uint64_t>& op_ids) {
  Visit visit(*this);
  for (uint64_t op_id : op_ids) {
    Op* op = ops_.live(op_id);
    if (!op || !op->ready || std::exchange(op->released, true) || faults_.diagnosing()) continue;
    faults_.broken() ? ops_.end(*op, Event::kFailed) : scheduler_.release(*op);
  }
  scheduler_.finish_confirmed();
}

void Group::release_all() {
  Visit visit(*this);
  if (faults_.fault()) ops_.end_if(Event::kFailed, [](const Op&) { return true; });
}

void Group::rematch(const Call& receive) {
  Visit visit(*this);
  if (faults_.working()) faults_.guarded([&] { scheduler_.mailbox().rematch(receive.peer, receive.tag); });
}

void Group::post_note(int peer, std::string_view note) {
  if (note.size() > kMaxFrame) throw std::length_error("a note is too large");
  Visit visit(*this);
  peers_.post(peer, Frame::kNote, note);
}

std::vector<Status> Group::survey() {
  std::lock_guard lock(lock_);
  std::vector<Status> statuses;
  for (int peer = 0; peer < size; ++peer) statuses.push_back(faults_.status_of(peer));
  return statuses;
}

bool Group::service(Seconds time) {
  std::lock_guard lock(lock_);
  if (state_ == State::kClosed) return false;
  scheduler_.set_asleep(false);
  // Data first: an op that can finish now has not timed out.
  const bool moved = advance_calls();
  if (time >= next_timer()) run_timers(time);
  if (state_ != State::kOpen) advance_close(time);
  publish();
  return moved;
}

bool Group::prepare_to_sleep(std::vector<pollfd>& fds) {
  std::lock_guard lock(lock_);
  scheduler_.set_asleep(true);
  const bool moved = advance_calls();
  scheduler_.watch(fds);
  publish();
  return moved;
}

// Moves data, unless it needs a rank that has left. Says whether anything moved.
bool Group::advance_calls() {
  detector_.check_leavers();
  if (!faults_.working()) return false;
  bool collectives = true, mail = true;  // breaking the group counts as moving
  faults_.guarded([&] { collectives = scheduler_.advance_collectives(); });
  faults_.guarded([&] { mail = scheduler_.advance_mail(); });
  scheduler_.note_stalls(collectives, mail);
  return collectives || mail;
}

void Group::run_timers(Seconds time) {
  while (Op* op = ops_.overdue(time)) expire(*op);
  if (time >= faults_.diagnosis_ends()) faults_.conclude();
  if (faults_.working()) detector_.check_stalls(time);
  if (time >= peers_.next_flush()) peers_.flush(time);
  if (time >= detector_.next_beat()) detector_.beat(time, [this](int peer) { read_from(peer); });
}

// A message may have been put back while the loop, which would have passed it on, is blocked. One that is only offered
// is left alone: its receive would then have begun, and its timeout would break the group.
void Group::expire(Op& op) {
  const uint64_t op_id = op.id;
  if (op.call->kind == Call::kReceive)
    faults_.guarded([&] { scheduler_.mailbox().rematch(op.peer, op.call->tag, false); });
  if (faults_.working() && ops_.live(op_id)) faults_.give_up(op, Fault::kTimeout);
}

void Group::on_readable(int peer) {
  std::lock_guard lock(lock_);
  if (state_ == State::kClosed) return;
  read_from(peer);
  if (state_ != State::kOpen) advance_close(now());
  publish();
}

// Nothing more from a peer that breaks the protocol can be trusted, so it is as good as dead.
void Group::read_from(int peer) {
  if (peers_.read(peer, [&](Frame kind, std::string_view body) { on_frame(peer, kind, body); })) return;
  detector_.lose(peer, Presence::kDead, rank);
  peers_.hang_up(peer);
}

void Group::on_frame(int from, Frame kind, std::string_view body) {
  switch (kind) {
    case Frame::kWake:
      if (faults_.working()) scheduler_.mailbox().check(from);
      return;
    case Frame::kHeartbeat: {
      const auto status = decode<Status>(body);
      peers_.update(from, status, true);
      // Ranks that only send wait for nothing, and would otherwise not find a mismatch until a later call.
      return faults_.guarded([&] { scheduler_.check_against_own({status.last.seq, status.last.signature}); });
    }
    case Frame::kProbe:
      return faults_.guarded([&, call = decode<CallId>(body)] { scheduler_.compare(from, call); });
    case Frame::kQuery:
      return peers_.post(from, Frame::kAnswer, encode(scheduler_.status(scheduler_.find(decode<CallId>(body)))));
    case Frame::kAnswer:
      peers_.update(from, decode<Status>(body), false);
      return faults_.stop_asking(from);
    case Frame::kFault:
      return detector_.on_fault(decode<Fault>(body));
    case Frame::kExpel:
      return detector_.on_expulsion(from, decode<Expulsion>(body));
    case Frame::kGoodbye:
      return detector_.on_goodbye(from, decode<Goodbye>(body));
    case Frame::kConfirm:
    case Frame::kSent:
    case Frame::kReceived:
      scheduler_.hear_confirmation(from, kind, body);
      return scheduler_.finish_confirmed();
    case Frame::kNote: {
      Event event{Event::kNote, id, from};
      Region{event.blobs[0].at_least(body.size()), body.size()}.write(body.data());
      return queue_->push(std::move(event));
    }
  }
  throw ProtocolError("a frame makes no sense");
}

void Group::close(Seconds patience) {
  Visit visit(*this);
  if (state_ > State::kClosing) return;
  state_ = State::kClosing;
  close_by_ = std::min(close_by_, now() + patience);
}

void Group::advance_close(Seconds time) {
  Mailbox& mailbox = scheduler_.mailbox();
  // Copies within this rank wait for nobody, and are no reason to break the group.
  if (state_ == State::kClosing && time >= close_by_ && !mailbox.copying()) {
    close_by_ = kNever;
    if (faults_.working()) ops_.end_if(Event::kWithdrawn, [&](const Op& op) { return mailbox.withdraw(op); });
    if (!ops_.empty()) faults_.break_with("it closed the group with calls unfinished");
  }
  if (may_leave()) {
    faults_.tell_peers();  // first, or a peer that has yet to hear of the fault would blame this rank for leaving
    peers_.tell_all(Frame::kHeartbeat, encode(scheduler_.status(nullptr)));
    Goodbye goodbye = scheduler_.goodbye();
    for (int peer = 0; peer < size; ++peer) {
      goodbye.messages = mailbox.sent_to(peer);
      peers_.post(peer, Frame::kGoodbye, encode(goodbye));
      if (peers_.presence(peer) == Presence::kLeft) peers_.hang_up(peer);
    }
    scheduler_.halt();
    peers_.leave();
    state_ = State::kLeaving;
    close_by_ = time + kLinger;
  }
  if (state_ != State::kLeaving || (time < close_by_ && !peers_.all_hung_up())) return;
  scheduler_.close();
  for (int peer = 0; peer < size; ++peer) peers_.hang_up(peer);
  state_ = State::kClosed;
  queue_->push({Event::kClosed, id});
}

}  // namespace aiocoll
