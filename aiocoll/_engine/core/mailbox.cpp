#include "core/mailbox.h"

#include <algorithm>
#include <cstring>

namespace aiocoll {
namespace {

constexpr size_t kEagerBytes = 64 << 10;
constexpr size_t kCreditBytes = 1 << 20;  // what one peer may leave in this rank's memory unasked
constexpr size_t kBookkeeping = 128;      // charged for each message, so that empty ones count too
constexpr size_t kSegment = 128 << 10;

template <class Map>
auto oldest(Map& map, uint64_t tag) {
  const auto found = map.lower_bound({tag, 0});
  return found != map.end() && found->first.first == tag ? found : map.end();
}

}  // namespace

const Mailbox::Peer* Mailbox::find(int peer) const {
  const auto found = peers_.find(peer);
  return found == peers_.end() ? nullptr : &found->second;
}

bool Mailbox::full(int peer) const { return find(peer) && find(peer)->sends >= kMaxOffers; }

bool Mailbox::drained(int peer) const { return !find(peer) || find(peer)->read >= find(peer)->to_read; }

uint64_t Mailbox::sent_to(int peer) const { return find(peer) ? find(peer)->sent : 0; }

bool Mailbox::needs(int rank) const {
  const Peer* peer = find(rank);
  return peer && (peer->sends || !peer->posted.empty() || !peer->accepted.empty());
}

void Mailbox::drain(int peer, uint64_t messages) {
  if (!messages) return;
  peers_[peer].to_read = messages;
  check(peer);
}

void Mailbox::reset() {
  peers_.clear();
  active_.clear();
  waits_.clear();
  copier_.reset();
}

void Mailbox::add(Op& op) {
  const Call& call = *op.call;
  Peer& peer = peers_[call.peer];
  if (call.peer != rank_) check(call.peer);
  if (call.kind == Call::kSend) return add_send(peer, op);
  peer.posted.emplace(Place(call.tag, op.id), &op);
  rematch(call.peer, call.tag);
}

void Mailbox::rematch(int rank, uint64_t tag, bool offers_too) {
  for (Peer& peer = peers_[rank];;) {
    const auto message = oldest(peer.arrived, tag);
    const auto receive = oldest(peer.posted, tag);
    if (message == peer.arrived.end() || receive == peer.posted.end()) return;
    if (message->second.offer && !offers_too) return;
    const auto node = peer.arrived.extract(message);
    const Arrival& arrival = node.mapped();
    peer.kept -= arrival.credit;
    peer.offers_kept -= arrival.offer != 0;
    match(rank, *peer.posted.extract(receive).mapped(), node.key().second, arrival, arrival.data.data());
  }
}

void Mailbox::add_send(Peer& peer, Op& op) {
  const size_t size = op.input().size();
  Header header{op.call->tag, op.label->signature, size, 0, kOffer};
  if (op.call->peer == rank_) {
    if (op.backend) complete_(op);  // first, so that its backend has the message before the receive asks for it
    arrive(rank_, header.id, {header.signature, size, 0, 0, {}, copier_.pack(op)}, nullptr);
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

void Mailbox::put_back(Op& op) {
  op.returning = true;
  Arrival message{
      op.label->signature, op.message_size(), 0, 0, {}, copying(op) ? copier_.repack(op) : copier_.pack(op)};
  peers_[op.peer].arrived.emplace(Place(op.call->tag, op.message), std::move(message));
  if (!copying(op)) complete_(op);
}

bool Mailbox::withdraw(const Op& op) {
  return op.call->kind == Call::kReceive && peers_[op.peer].posted.erase({op.call->tag, op.id});
}

void Mailbox::arrive(int rank, uint64_t tag, Arrival arrival, const char* data) {
  Peer& peer = peers_[rank];
  const uint64_t number = ++peer.arrivals;
  const auto receive = oldest(peer.posted, tag);
  if (receive != peer.posted.end() && oldest(peer.arrived, tag) == peer.arrived.end()) {
    return match(rank, *peer.posted.extract(receive).mapped(), number, arrival, data);
  }
  peer.kept += arrival.credit;
  peer.offers_kept += arrival.offer != 0;
  if (peer.kept > kCreditBytes || peer.offers_kept > kMaxOffers) {
    throw ProtocolError("a peer sent more than its credit allows");
  }
  if (data) std::memcpy(arrival.data.at_least(arrival.total), data, arrival.total);
  peer.arrived.emplace(Place(tag, number), std::move(arrival));
}

void Mailbox::match(int rank, Op& op, uint64_t number, const Arrival& arrival, const char* data) {
  if (arrival.signature != op.label->signature) throw MailMismatch{&op, arrival.signature};
  if (op.call->into_blob ? arrival.total > kMaxObject : arrival.total != op.out.size()) {
    throw ProtocolError("a message has the wrong size");
  }
  if (op.call->into_blob) op.blobs.emplace(0, arrival.total);
  op.message = number;
  if (arrival.parcel) {
    copier_.unpack(op, arrival.parcel);
    if (!copying(op)) complete_(op);
    return;
  }
  Peer& peer = peers_[rank];
  if (arrival.offer) {
    peer.accepted.emplace(arrival.offer, Incoming{&op, 0});
    if (op.call->ordered) op.propose();
    peer.queue.push_back({{arrival.offer, op.launch_time, arrival.total, 0, kAccept}, nullptr, 0});
    return;
  }
  op.message_part(0, arrival.total).write(data);
  if ((peer.owed += arrival.credit) >= kCreditBytes / 4) {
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
  if ((next.offset += from.size) < next.header.total) {
    peer.queue.push_back(next);  // to the back, so that a large message holds up no other
  } else {
    --peer.sends;
    complete_(*next.op);
  }
  return true;
}

bool Mailbox::read(int rank, Peer& peer) {
  const Header* peeked = links_.peek(rank, 0);
  if (!peeked) return false;
  const Header header = *peeked;
  if (header.kind == kData) {
    const auto found = peer.accepted.find(header.id);
    if (found == peer.accepted.end()) throw ProtocolError("data came that was not accepted");
    auto& [op, offset] = found->second;
    const size_t total = op->message_size();
    if (header.size > total - offset) throw ProtocolError("a message runs past its end");
    if (!links_.receive(rank, op->message_part(offset, header.size))) return false;
    ++peer.read;
    op->launch_time = std::max(op->launch_time, header.signature);
    if ((offset += header.size) == total) complete_(*peer.accepted.extract(found).mapped().op);
    return true;
  }
  if (header.size != (header.kind == kEager ? header.total : 0)) throw ProtocolError("a message has the wrong size");
  const char* data = links_.payload(rank);
  if (!data) return false;
  if (header.kind == kEager) {
    arrive(rank, header.id, {header.signature, header.total, 0, header.total + kBookkeeping, {}}, data);
  } else if (header.kind == kOffer) {
    arrive(rank, header.id, {header.signature, header.total, ++peer.offers_seen, 0, {}}, nullptr);
  } else if (header.kind == kAccept && peer.offered.contains(header.id)) {
    Op* op = peer.offered.extract(header.id).mapped();
    op->launch_time = header.signature;
    if (op->call->ordered) op->propose();
    peer.queue.push_back({{header.id, op->launch_time, op->input().size(), 0, kData}, op, 0});
  } else if (header.kind == kCredit && header.total <= peer.spent) {
    peer.spent -= header.total;
  } else {
    throw ProtocolError("a message makes no sense");
  }
  links_.release(rank);
  ++peer.read;
  return true;
}

bool Mailbox::advance() {
  waits_.clear();
  const uint64_t before = links_.progress();
  for (auto at = active_.begin(); at != active_.end();) {
    const int rank = *at;
    Peer& peer = peers_[rank];
    if (!peer.queue.empty() && !write(rank, peer)) waits_.push_back({rank, true});
    const bool was_read = read(rank, peer);
    const bool expects = needs(rank) || ((links_.mid_message(rank) || !drained(rank)) && !links_.failed(rank));
    if (expects && !was_read) waits_.push_back({rank, false});
    // Credit for a peer that has gone is not worth waiting to send.
    const bool owes = !peer.queue.empty() && !links_.failed(rank);
    at = was_read || expects || owes ? std::next(at) : active_.erase(at);
  }
  if (!copier_.busy()) return links_.progress() != before;
  if (Op* finished = copier_.advance()) complete_(*finished);
  return true;
}

}  // namespace aiocoll
