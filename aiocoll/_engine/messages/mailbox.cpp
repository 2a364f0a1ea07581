#include "messages/mailbox.h"

#include <algorithm>
#include <cstring>

namespace aiocoll {
namespace {

constexpr size_t kEagerBytes = 64 << 10;
constexpr size_t kCreditBytes = 1 << 20;              // what one peer may leave in this rank's memory unasked
constexpr size_t kCreditReturned = kCreditBytes / 4;  // at a time
constexpr size_t kBookkeeping = 128;                  // charged for each message, so that empty ones count too
constexpr size_t kSegment = Copier::kSegment;

template <class Map>
auto oldest(Map& map, uint64_t tag) {
  const auto found = map.lower_bound({tag, 0});
  return found != map.end() && found->first.first == tag ? found : map.end();
}

}  // namespace

const Mailbox::Peer* Mailbox::find(int peer) const { return peers_.empty() ? nullptr : peers_[peer].get(); }

Mailbox::Peer& Mailbox::peer_at(int rank) {
  if (peers_.empty()) peers_.resize(size_);
  if (!peers_[rank]) peers_[rank] = std::make_unique<Peer>();
  return *peers_[rank];
}

void Mailbox::activate(int rank) {
  if (!std::exchange(peer_at(rank).active, true)) active_.push_back(rank);
}

bool Mailbox::full(int peer) const { return find(peer) && find(peer)->sends >= kMaxOffers; }

bool Mailbox::drained(int peer) const { return !find(peer) || find(peer)->read >= find(peer)->to_read; }

uint64_t Mailbox::sent_to(int peer) const { return find(peer) ? find(peer)->sent : 0; }

size_t Mailbox::waiting_from(int rank) const {
  const Peer* peer = find(rank);
  return peer ? std::ranges::count_if(peer->arrived, [](const auto& each) { return each.second.whole(); }) : 0;
}

bool Mailbox::needs(int rank) const {
  const Peer* peer = find(rank);
  return peer && (peer->sends || !peer->posted.empty() || !peer->accepted.empty());
}

void Mailbox::check(int peer) {
  peer_at(peer).checking = true;
  activate(peer);
}

void Mailbox::drain(int peer, uint64_t messages) {
  peer_at(peer).left = true;
  expect(peer, messages);
}

void Mailbox::expect(int peer, uint64_t messages) {
  if (!messages) return;
  peer_at(peer).to_read = messages;
  check(peer);
}

void Mailbox::inherit(Unreceived messages, const std::vector<int>& ranks) {
  uint64_t number = 0;
  for (Arrival& message : messages) {
    if ((message.envelope.sender = ranks.at(message.envelope.sender)) < 0) continue;
    message.envelope.number = ++number;
    message.credit = 0;  // which was the old group's
    probes_.on_waiting(keep(std::move(message)).envelope);
  }
}

void Mailbox::reset() {
  if (sealed_) {
    for (const auto& peer : peers_) {
      if (!peer) continue;
      for (auto& [place, message] : peer->arrived) {
        if (message.whole() && !(message.parcel && copier_.busy(*message.parcel))) {
          unreceived_.push_back(std::move(message));
        }
      }
    }
    std::ranges::sort(unreceived_, {}, [](const Arrival& message) { return message.envelope.number; });
  }
  peers_.clear();
  active_.clear();
  waits_.clear();
  copier_.reset();
  probes_ = {};
  mid_bulk_ = false;
}

void Mailbox::add(Op& op) {
  const Call& call = *op.call;
  if (call.kind == Call::kProbe) {
    for (int rank = 0; rank < size_ && !probes_.pending(); ++rank) {
      if (rank != rank_) check(rank);
    }
    return probes_.add(op);
  }
  Peer& peer = peer_at(call.peer);
  if (call.peer != rank_) activate(call.peer);
  if (call.kind == Call::kSend) return add_send(peer, op);
  peer.posted.emplace(Place(call.tag, op.id), &op);
  rematch(call.peer, call.tag);
}

void Mailbox::rematch(int rank, uint64_t tag, bool offers_too) {
  for (Peer& peer = peer_at(rank);;) {
    const auto message = oldest(peer.arrived, tag);
    const auto receive = oldest(peer.posted, tag);
    if (message == peer.arrived.end() || receive == peer.posted.end()) return;
    if (message->second.offer && !offers_too) return;
    if (message->second.coming) {
      message->second.wanted = true;
      return;
    }
    const auto node = peer.arrived.extract(message);
    Arrival& arrival = node.mapped();
    peer.kept -= arrival.credit;
    peer.offers_kept -= arrival.offer != 0;
    Op& op = *peer.posted.extract(receive).mapped();
    op.reported = probes_.on_taken(arrival.envelope);
    probes_.look_again(tag);
    match(op, arrival, arrival.data.data());
  }
}

void Mailbox::add_send(Peer& peer, Op& op) {
  const size_t size = op.input().size();
  Header header{op.call->tag, op.label->signature, size, 0, kOffer, {wall_time()}};
  if (op.call->peer == rank_) {
    if (op.backend) complete_(op);  // first, so that its backend has the message before the receive asks for it
    arrive(rank_, header, {header.signature, size, 0, 0, {}, copier_.pack(op)}, nullptr);
    if (!op.backend && !copying(op)) complete_(op);
    return;
  }
  ++peer.sends;
  if (!op.backend && size <= kEagerBytes && peer.spent + size + kBookkeeping <= kCreditBytes) {
    peer.spent += size + kBookkeeping;
    header.kind = kEager;
    header.size = size;
    peer.queue.push_back({header, &op, 0});
  } else {
    peer.offered.emplace(++peer.offers_made, &op);
    peer.queue.push_back({header, nullptr, 0});
  }
}

Region Mailbox::Arrival::part(size_t offset, size_t size) {
  return {parcel ? (*parcel)[offset / kSegment].at_least(size) : data.data() + offset, size};
}

Mailbox::Arrival& Mailbox::keep(Arrival arrival) {
  const Envelope envelope = arrival.envelope;
  return peer_at(envelope.sender)
      .arrived.emplace(Place(envelope.tag, envelope.number), std::move(arrival))
      .first->second;
}

void Mailbox::put_back(Op& op) {
  if (!op.is_unwanted()) op.given_up = Op::GivenUp::kCancelled;
  Peer& peer = peer_at(op.message.sender);
  if (op.call->kind == Call::kProbe) {
    probes_.take_back(op.message, peer.arrived.contains({op.message.tag, op.message.number}));
    return complete_(op);
  }
  Incoming* incoming = op.offer ? &peer.accepted.at(op.offer) : nullptr;
  Arrival message{op.label->signature, op.message_size(), 0, 0, {}, nullptr, op.message, incoming != nullptr};
  if (copying(op)) {
    message.parcel = copier_.repack(op);
  } else if (op.call->into_blob()) {
    message.data = std::move(op.blobs.extract(0).mapped());
  } else {
    message.parcel = incoming ? copier_.pack_first(op, incoming->offset / kSegment) : copier_.pack(op);
  }
  probes_.on_put_back(op.message, op.reported);
  Arrival& kept = keep(std::move(message));
  if (incoming) *incoming = {nullptr, incoming->offset, &kept};
  if (!copying(op)) complete_(op);
}

bool Mailbox::withdraw(const Op& op) {
  if (op.call->kind == Call::kProbe) return probes_.withdraw(op);
  probes_.look_again(op.call->tag);
  return op.call->kind == Call::kReceive && peer_at(op.peer).posted.erase({op.call->tag, op.id});
}

void Mailbox::arrive(int rank, const Header& header, Arrival arrival, const char* data) {
  Peer& peer = peer_at(rank);
  const uint64_t tag = header.id;
  peer.latest = std::max(peer.latest, probes_.clamp_sent_at(header.sent_at));
  arrival.envelope = {tag, peer.latest, rank, ++arrivals_};
  const auto receive = oldest(peer.posted, tag);
  if (receive != peer.posted.end() && oldest(peer.arrived, tag) == peer.arrived.end()) {
    return match(*peer.posted.extract(receive).mapped(), arrival, data);
  }
  peer.kept += arrival.credit;
  peer.offers_kept += arrival.offer != 0;
  if (peer.kept > kCreditBytes || peer.offers_kept > kMaxOffers) {
    throw ProtocolError("a peer sent more than its credit allows");
  }
  if (data) std::memcpy(arrival.data.at_least(arrival.total), data, arrival.total);
  probes_.on_waiting(keep(std::move(arrival)).envelope);
}

void Mailbox::match(Op& op, Arrival& arrival, const char* data) {
  if (arrival.signature != op.label->signature) throw MailMismatch{&op, arrival.signature};
  op.message = arrival.envelope;
  if (!op.call->into_blob()) {
    if (arrival.total != op.out.size()) throw ProtocolError("a message has the wrong size");
  } else if (data && !arrival.credit) {  // a blob that was put back
    op.blobs.emplace(0, std::move(arrival.data));
    return complete_(op);
  } else {
    op.add_blob(0, arrival.total);
  }
  if (arrival.parcel) {
    copier_.unpack(op, arrival.parcel);
    if (!copying(op)) complete_(op);
    return;
  }
  Peer& peer = peer_at(op.peer);
  if (arrival.offer) {
    peer.accepted.emplace(op.offer = arrival.offer, Incoming{&op, 0, nullptr});
    if (op.call->ordered) op.propose();
    peer.queue.push_back(
        {{.id = arrival.offer, .total = arrival.total, .kind = kAccept, .launch_time = op.launch_time}, nullptr, 0});
    return;
  }
  op.message_part(0, arrival.total).write(data);
  if ((peer.owed += arrival.credit) >= kCreditReturned) {
    peer.queue.push_back({{0, 0, std::exchange(peer.owed, 0), 0, kCredit}, nullptr, 0});
  }
  complete_(op);
}

bool Mailbox::write(int rank, Peer& peer) {
  Outgoing next = peer.queue.front();
  if (next.header.kind == kData) next.header.size = std::min(kSegment, next.header.total - next.offset);
  const Region from = next.op ? next.op->message_part(next.offset, next.header.size) : Region{};
  if (!links_.send({&rank, 1}, next.header, from)) return false;
  ++peer.sent;
  peer.queue.pop_front();
  if (!next.op) return true;
  if (next.header.total > kBulkBytes) mid_bulk_ = next.offset + from.size < next.header.total;
  if ((next.offset += from.size) < next.header.total) {
    peer.queue.push_back(next);  // to the back, so that a large message holds up no other
  } else {
    --peer.sends;
    complete_(*next.op);
  }
  return true;
}

bool Mailbox::read_data(int rank, Peer& peer, const Header& header) {
  const auto found = peer.accepted.find(header.id);
  if (found == peer.accepted.end()) throw ProtocolError("data came that was not accepted");
  const auto [op, offset, arrival] = found->second;
  const size_t total = op ? op->message_size() : arrival->total, size = std::min(kSegment, total - offset);
  if (header.size != size) throw ProtocolError("a segment has the wrong size");
  if (!links_.receive(rank, op ? op->message_part(offset, size) : arrival->part(offset, size))) return false;
  ++peer.read;
  if (total > kBulkBytes) mid_bulk_ = offset + size < total;
  if (op) op->launch_time = std::max(op->launch_time, header.launch_time);
  if ((found->second.offset += size) < total) return true;
  peer.accepted.erase(found);
  if (op) {
    op->offer = 0;
    complete_(*op);
  } else {
    arrival->coming = false;
    if (arrival->wanted || peer.left) rematch(rank, arrival->envelope.tag);
  }
  return true;
}

bool Mailbox::read(int rank, Peer& peer) {
  const Header* peeked = links_.peek(rank, 0);
  if (!peeked) return false;
  const Header header = *peeked;
  if (header.kind == kData) return read_data(rank, peer, header);
  if (header.size != (header.kind == kEager ? header.total : 0)) throw ProtocolError("a message has the wrong size");
  const char* data = links_.payload(rank);
  if (!data) return false;
  if (header.kind == kEager) {
    arrive(rank, header, {header.signature, header.total, 0, header.total + kBookkeeping, {}}, data);
  } else if (header.kind == kOffer) {
    arrive(rank, header, {header.signature, header.total, ++peer.offers_seen, 0, {}}, nullptr);
  } else if (header.kind == kAccept && peer.offered.contains(header.id)) {
    Op* op = peer.offered.extract(header.id).mapped();
    op->launch_time = header.launch_time;
    if (op->call->ordered) op->propose();
    peer.queue.push_back(
        {{.id = header.id, .total = op->input().size(), .kind = kData, .launch_time = op->launch_time}, op, 0});
  } else if (header.kind == kCredit && header.total <= peer.spent) {
    peer.spent -= header.total;
  } else {
    throw ProtocolError("a message makes no sense");
  }
  links_.release(rank);
  ++peer.read;
  return true;
}

bool Mailbox::answer_probes() {
  const auto has_receive = [&](const Envelope& message) {
    const auto& posted = peer_at(message.sender).posted;
    return oldest(posted, message.tag) != posted.end();
  };
  return probes_.report(has_receive, complete_);
}

// Reading may take a system call. A small send needs none unless credit may have come back, and a receive none while
// an earlier one finds its link empty.
bool Mailbox::advance_for(const Op& op) {
  if (op.peer < 0 || op.peer == rank_) return advance();
  const int rank = op.peer;  // writing may end the op
  Peer& peer = peer_at(rank);
  if (op.call->kind == Call::kReceive) return (peer.posted.size() < 2 || !peer.queue.empty()) && advance();
  peer.checking |= peer.spent >= 2 * kCreditReturned;  // which may lie behind other messages
  const bool only_writes =
      !sealed_ && peer.spent < kCreditReturned && peer.queue.size() == 1 && peer.queue.front().op == &op;
  if (!only_writes || !write(rank, peer)) return advance();
  links_.flush();
  peer.active = is_active(rank, peer);
  if (!peer.active) std::erase(active_, rank);
  return true;
}

bool Mailbox::expects(int rank, const Peer& peer) const {
  return needs(rank) || (probes_.pending() && !peer.left) ||
         ((links_.mid_message(rank) || !drained(rank)) && !links_.failed(rank));
}

// Credit for a peer that has gone is not worth waiting to send.
bool Mailbox::is_active(int rank, const Peer& peer) const {
  return peer.checking || expects(rank, peer) || (!peer.queue.empty() && !links_.failed(rank));
}

bool Mailbox::advance() {
  waits_.clear();
  const uint64_t before = links_.progress(), arrived = arrivals_;
  for (const int rank : active_) {
    Peer& peer = peer_at(rank);
    if (!peer.queue.empty() && !sealed_ && !write(rank, peer)) waits_.push_back({rank, true});
    const bool was_read = read(rank, peer);
    if (!was_read && expects(rank, peer)) waits_.push_back({rank, false});
    peer.checking &= was_read;
    peer.active = is_active(rank, peer);
  }
  links_.flush();
  std::erase_if(active_, [&](int rank) { return !peers_[rank]->active; });
  const bool answered = probes_.pending() && arrivals_ == arrived && answer_probes();
  if (!copier_.busy()) return answered || links_.progress() != before;
  if (Op* finished = copier_.advance()) complete_(*finished);
  return true;
}

}  // namespace aiocoll
