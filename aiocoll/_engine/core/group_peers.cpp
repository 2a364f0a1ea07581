// The control channels: heartbeats, probes for calls that differ, losses, and leaving.
#include <algorithm>

#include "core/group.h"

namespace aiocoll {
namespace {

constexpr Seconds kFirstProbe = 5e-3, kSlowestProbe = 1;
// A data link ends a moment before the control channel says why. Past this, the link itself has failed.
constexpr Seconds kLinkGrace = 0.5;
constexpr Seconds kFlushRetry = 5e-3;
constexpr Seconds kLinger = 1;

}  // namespace

void Group::Stall::note(bool busy, bool moved) {
  if (moved || !busy) {
    *this = {};
  } else if (since == kNever) {
    since = now();
    next = since + kFirstProbe;
  }
}

bool Group::Stall::due(Seconds time) {
  if (time < next) return false;
  next = time + std::min(time - since, kSlowestProbe);
  return true;
}

void Group::post(int peer, Frame kind, std::string_view body) {
  Channel& channel = peers_[peer].channel;
  // A peer that is not reading needs none of what will be said again anyway.
  if (channel.backlog() && kind <= Frame::kProbe) return;
  channel.post(kind, body);
  if (channel.backlog()) next_flush_ = std::min(next_flush_, now() + kFlushRetry);
}

void Group::flush(Seconds time) {
  next_flush_ = kNever;
  for (Peer& peer : peers_) {
    peer.channel.flush();
    if (peer.channel.backlog()) next_flush_ = time + kFlushRetry;
  }
}

void Group::tell_all(Frame kind, std::string_view body) {
  for (int peer = 0; peer < size; ++peer) post(peer, kind, body);
}

void Group::post_note(int peer, std::string_view note) {
  if (note.size() > kMaxFrame) throw std::length_error("a note is too large");
  Visit visit(*this);
  post(peer, Frame::kNote, note);
}

void Group::exclude(int peer) {
  Visit visit(*this);
  lose(peer, Presence::kExcluded, rank);
}

void Group::on_readable(int peer) {
  std::lock_guard lock(lock_);
  if (state_ == State::kClosed) return;
  read_from(peer);
  if (state_ != State::kOpen) advance_close(now());
  publish();
}

void Group::read_from(int from) {
  Peer& peer = peers_[from];
  try {
    while (peer.channel.fill()) {
      peer.heard = now();
      while (auto frame = peer.channel.next()) {
        if (state_ != State::kLeaving) {
          on_frame(from, frame->first, frame->second);
        } else if (frame->first == Frame::kGoodbye) {
          peer.channel.close();  // both leave at once, and neither needs more from the other
        }
      }
    }
    if (!peer.channel.ended()) return;
  } catch (const ProtocolError&) {
    // Nothing more from it can be trusted, so it is as good as dead.
  }
  if (state_ != State::kLeaving) lose(from, Presence::kDead, rank);
  peer.channel.close();
}

void Group::on_frame(int from, Frame kind, std::string_view body) {
  Peer& peer = peers_[from];
  const auto valid = [&](int other) {
    if (other < 0 || other >= size) throw ProtocolError("a rank is out of range");
  };
  switch (kind) {
    case Frame::kWake:
      if (working()) mailbox_.check(from);
      return;
    case Frame::kHeartbeat:
    case Frame::kAnswer: {
      Status status = decode<Status>(body);
      status.presence = peer.status.presence;
      if (kind == Frame::kHeartbeat) status.asked = peer.status.asked;
      peer.status = std::move(status);
      // Ranks that only send wait for nothing, and would otherwise not find out until a later call.
      if (const CallNote& last = peer.status.last; kind == Frame::kHeartbeat && last.seq && last.seq <= called_)
        check_against_own({last.seq, last.signature});
      if (kind == Frame::kAnswer && std::exchange(peer.asked, false) && --unanswered_ == 0) conclude();
      return;
    }
    case Frame::kProbe:
      return compare(from, decode<CallId>(body));
    case Frame::kQuery:
      return post(from, Frame::kAnswer, encode(own_status(find(decode<CallId>(body)))));
    case Frame::kFault: {
      Fault fault = decode<Fault>(body);
      valid(fault.origin);
      for (const Status& status : fault.statuses) valid(status.rank);
      if (fault.kind > Fault::kAbort) throw ProtocolError("a fault is of no known kind");
      finish_what_has_come();
      if (!working()) return;
      halt(std::move(fault));
      return settle();
    }
    case Frame::kExpel: {
      const auto expulsion = decode<Expulsion>(body);
      valid(expulsion.rank);
      if (expulsion.presence < Presence::kDead || expulsion.presence > Presence::kExcluded) break;
      return on_expulsion(from, expulsion);
    }
    case Frame::kGoodbye: {
      const auto goodbye = decode<Goodbye>(body);
      if (std::exchange(peer.status.presence, Presence::kLeft) == Presence::kLeft) break;
      peer.status.finished = goodbye.finished;
      if (!peer.status.asked.signature) peer.status.asked = peer.status.last;
      if (std::exchange(peer.asked, false) && --unanswered_ == 0) conclude();
      leavers_.push_back(from);
      collective_links_.forget(from);
      mail_links_.forget(from);
      if (working()) mailbox_.drain(from, goodbye.messages);
      port_->push({Event::kGone, id, from, {}, static_cast<int>(Presence::kLeft)});
      compare(from, goodbye.last);
      return check_leavers();
    }
    case Frame::kConfirm:
      confirmed_.hear(from, decode<uint64_t>(body));
      return confirm_collectives();
    case Frame::kSent:
    case Frame::kReceived: {
      Messages& messages = kind == Frame::kSent ? peer.receives : peer.sends;
      ++messages.confirmed;
      return confirm_messages(messages);
    }
    case Frame::kNote: {
      Event event{Event::kNote, id, from};
      Region{event.blobs[0].at_least(body.size()), body.size()}.write(body.data());
      return port_->push(std::move(event));
    }
  }
  throw ProtocolError("a frame makes no sense");
}

// Holds the peer's call against this rank's own of that number, now or when it is made.
void Group::compare(int from, CallId call) {
  CallId& kept = peers_[from].probe;
  probes_kept_ -= kept.seq != 0;
  kept = call.seq > called_ ? call : CallId{};
  probes_kept_ += kept.seq != 0;
  if (call.seq && !kept.seq) check_against_own(call);
}

void Group::check_against_own(CallId call) {
  const Record* own = find(call);
  if (own && own->label->signature != call.signature) mismatch({call.seq}, own, -1);
}

void Group::on_expulsion(int from, Expulsion expulsion) {
  if (expulsion.rank != rank) return lose(expulsion.rank, expulsion.presence, from);
  expelled_ = expulsion.presence;
  break_for(rank, from);
  port_->push({Event::kGone, id, rank, {}, static_cast<int>(expulsion.presence)});
  for (int peer = 0; peer < size; ++peer) {
    if (peer != rank) lose(peer, Presence::kExcluded, from);
  }
}

// Whoever sees a loss first tells everyone, the lost rank too, so that all count the same ranks as living.
void Group::lose(int lost, Presence presence, int origin) {
  Peer& peer = peers_[lost];
  if (peer.status.presence != Presence::kPresent || state_ >= State::kLeaving) return;
  peer.status.presence = presence;
  if (!expelled_) {
    const std::string expulsion = encode(Expulsion{lost, presence});
    origin == rank ? tell_all(Frame::kExpel, expulsion) : post(lost, Frame::kExpel, expulsion);
  }
  peer.channel.close();
  if (std::exchange(peer.asked, false) && --unanswered_ == 0) conclude();
  finish_what_has_come();
  break_for(lost, origin);
  port_->push({Event::kGone, id, lost, {}, static_cast<int>(presence)});
}

// A rank that closed harms only the calls that still need it. It waits for its channel to close, which says that all
// it sent has been read.
void Group::check_leavers() {
  for (int leaver : leavers_) {
    const bool drained = mailbox_.drained(leaver);
    if (drained) peers_[leaver].channel.close();
    const bool skipped = !queue_.empty() && queue_.front()->seq > peers_[leaver].status.finished;
    if (working() && (skipped || (drained && mailbox_.needs(leaver)))) {
      break_for(leaver, rank);
      tell_all(Frame::kFault, encode(*fault_));
    }
  }
}

// Ranks whose calls differ may each wait for the other to send, so no header would ever show it: tell them the call.
// And a peer that expects no mail does not look for it, so ask it to make room.
void Group::check_stalls(Seconds time) {
  const auto check = [&](Stall& stall, Links& links, std::vector<Wait> waits, Frame kind, const std::string& body) {
    for (int peer : links.blockers(waits)) {
      // A rank that has left sends no heartbeats, and what it still owes may have been cut off.
      const bool overdue = peers_[peer].status.presence == Presence::kLeft && time - stall.since > peer_timeout_;
      if (!overdue && !(links.failed(peer) && time - stall.since > kLinkGrace)) continue;
      lose(peer, Presence::kDead, rank);
      return break_for(peer, rank);
    }
    if (kind == Frame::kWake) std::erase_if(waits, [](const Wait& wait) { return !wait.to_send; });
    for (int peer : links.blockers(waits)) post(peer, kind, body);
  };
  if (runner_.running() && collective_stall_.due(time)) {
    const CallId call{next_collective()->seq, next_collective()->label->signature};
    check(collective_stall_, collective_links_, runner_.waits(), Frame::kProbe, encode(call));
  }
  if (mailbox_.busy() && mail_stall_.due(time)) check(mail_stall_, mail_links_, mailbox_.waits(), Frame::kWake, {});
}

void Group::beat(Seconds time) {
  // If this process was itself stopped, as by Ctrl-Z, the peers' silence meanwhile proves nothing.
  const bool was_stopped = time - next_beat_ > peer_timeout_ / 2;
  next_beat_ = time + heartbeat_;
  if (state_ >= State::kLeaving) return;
  for (int peer = 0; peer < size; ++peer) {
    Seconds& heard = peers_[peer].heard;
    if (was_stopped) heard = std::max(heard, time);
    if (time - heard > peer_timeout_) read_from(peer);
    if (time - heard > peer_timeout_) lose(peer, Presence::kSilent, rank);
  }
  tell_all(Frame::kHeartbeat, encode(own_status(nullptr)));
}

void Group::close(Seconds patience) {
  Visit visit(*this);
  if (state_ > State::kClosing) return;
  state_ = State::kClosing;
  close_by_ = std::min(close_by_, now() + patience);
}

void Group::advance_close(Seconds time) {
  // Copies within this rank wait for nobody, and are no reason to break the group.
  if (state_ == State::kClosing && time >= close_by_ && !mailbox_.copying()) {
    close_by_ = kNever;
    for (auto at = live_.begin(); working() && at != live_.end();) {
      if (Op& op = *(at++)->second; mailbox_.withdraw(op)) end(op, Event::kWithdrawn);
    }
    if (!live_.empty()) break_with("it closed the group with calls unfinished");
  }
  if (state_ == State::kClosing && live_.empty() && diagnosis_ends_ == kNever) {
    // The cause goes first, or a peer that has yet to hear of it would blame this rank for leaving.
    if (fault_ && !fault_told_) tell_all(Frame::kFault, encode(*fault_));
    tell_all(Frame::kHeartbeat, encode(own_status(nullptr)));
    const Record* last = called_ ? find({called_}) : nullptr;
    const CallId call = last ? CallId{called_, last->label->signature} : CallId{};
    for (int peer = 0; peer < size; ++peer)
      post(peer, Frame::kGoodbye, encode(Goodbye{call, finished_, mailbox_.sent_to(peer)}));
    for (int leaver : leavers_) peers_[leaver].channel.close();
    mailbox_.reset();
    state_ = State::kLeaving;
    close_by_ = time + kLinger;
  }
  if (state_ != State::kLeaving) return;
  if (time < close_by_ && std::ranges::any_of(peers_, [](Peer& peer) { return peer.channel.open(); })) return;
  collective_links_.close();
  mail_links_.close();
  runner_.free_memory();
  file_.reset();
  for (Peer& peer : peers_) {
    peer.channel.close();
    peer.file.reset();
  }
  state_ = State::kClosed;
  close_by_ = next_beat_ = next_flush_ = kNever;
  port_->push({Event::kClosed, id});
}

}  // namespace aiocoll
