#include "collectives/runner.h"

#include <algorithm>

#include "kernels/float_mode.h"

namespace aiocoll {

// Up to this size, a copy out of staging costs less than a second system call.
constexpr size_t kReadWithHeader = 16 << 10;
constexpr size_t kSnapshotStep = 256 << 10;
constexpr size_t kScratchKept = 4 << 20;
// Small segments move in runs. A flush after each would wait for its stores to reach the peer, one peer at a time.
constexpr size_t kRun = 64 << 10, kLeastCharged = 2 << 10;

enum Form : uint32_t { kPlain, kEncoded, kWrittenBack };

void Runner::begin(Op& op) {
  op_ = &op;
  values_ = op.call->lengths.values.data();
  if (op.call->known) offer_counts();
  snapshot_taken_ = 0;
  if (op.snapshot) snapshot_ = Bytes(op.in.size());
  enter(0);
}

void Runner::reset() {
  op_ = nullptr;
  stage_ = nullptr;
  waits_.clear();
  snapshot_ = {};
  if (scratch_.size() > kScratchKept) scratch_ = {};
}

void Runner::free_memory() {
  scratch_ = {};
  staging_ = {};
  combiner_.free_memory();
}

// The counts that come are first, and this rank's own follow until they have been sent.
void Runner::offer_counts() {
  const std::vector<int64_t>& own = op_->call->known->send_counts;
  op_->counts.assign(op_->call->plan->finds_counts, 0);
  op_->counts.insert(op_->counts.end(), own.begin(), own.end());
}

// Measures the plan again, now that all its sizes are known, and makes the output.
void Runner::use_counts() {
  const Call& call = *op_->call;
  std::vector<size_t> sizes = call.known->sizes;
  size_t end = 0;
  op_->counts.resize(call.plan->finds_counts);
  for (const uint64_t rows : op_->counts) {
    if (rows > (PTRDIFF_MAX - end) / std::max<size_t>(call.known->row_bytes, 1))
      throw ProtocolError("a count is too large");
    sizes.push_back(end += rows * call.known->row_bytes);
  }
  found_ = call.plan->measure(sizes);
  values_ = found_.values.data();
  op_->add_blob(0, found_.out_bytes);
  op_->out.append(op_->blobs.at(0).data(), found_.out_bytes);
}

void Runner::enter(size_t stage) {
  const std::vector<Stage>& stages = op_->call->plan->stages;
  stage_ = stage < stages.size() ? &stages[stage] : nullptr;
  if (!stage_) return;
  if (op_->call->ordered && stage + 1 == stages.size()) op_->propose();
  if (op_->call->known && stage == 1) use_counts();
  scratch_.at_least(stage_->scratch + stage_->windows * stage_->depth * window_slot());
  seek(outgoing_ = {&stage_->outgoing, 0, 0});
  seek(incoming_ = {&stage_->incoming, 0, 0});
}

size_t Runner::size_of(const Span& span) const {
  if (!span.whole) return values_[span.size];
  if (span.buffer != Buffer::kBlob) return op_->input().size();
  const auto blob = op_->blobs.find(offset_of(span));
  return blob == op_->blobs.end() ? 0 : blob->second.size();
}

// Moves on to the first task, from here, that has a segment in its tick.
void Runner::seek(Cursor& cursor) const {
  const auto has_from = [&](const Task& task, size_t tick) {
    return tick <= task.delay || (tick - task.delay) * stage_->segment < size_of(task.span);
  };
  for (;; cursor.index = 0) {
    for (; cursor.index < cursor.tasks->size() && cursor.task().delay <= cursor.tick; ++cursor.index) {
      if (has_from(cursor.task(), cursor.tick)) return;
    }
    ++cursor.tick;
    if (std::none_of(cursor.tasks->rbegin(), cursor.tasks->rend(),
                     [&](auto& task) { return has_from(task, cursor.tick); })) {
      cursor.tick = SIZE_MAX;
      return;
    }
  }
}

bool Runner::may_run(const Cursor& cursor, const Cursor& other) const {
  if (cursor.task().needs < 0) return true;
  const size_t needs = cursor.task().needs;
  return std::pair(other.tick, other.index) > std::pair(cursor.segment() + (*other.tasks)[needs].delay, needs);
}

bool Runner::may_write() const {
  return may_run(incoming_, outgoing_) && (!stage_->windows || outgoing_.tick >= incoming_.tick);
}

Region Runner::region(const Span& span, size_t segment) const {
  const size_t at = segment * stage_->segment, size = std::min(stage_->segment, size_of(span) - at);
  switch (span.buffer) {
    case Buffer::kIn:
      if (op_->snapshot) return {snapshot_.data() + offset_of(span) + at, size};
      return Region::of(op_->input(), offset_of(span) + at, size);
    case Buffer::kOut:
      return Region::of(op_->out, offset_of(span) + at, size);
    case Buffer::kScratch:
      return {scratch_.data() + offset_of(span) + at, size};
    case Buffer::kLaunchTime:
      return {reinterpret_cast<char*>(&op_->launch_time) + offset_of(span), size};
    case Buffer::kCounts:
      return {reinterpret_cast<char*>(op_->counts.data()) + offset_of(span) + at, size};
    case Buffer::kWindow: {
      const size_t slot = offset_of(span) * stage_->depth + segment % stage_->depth;
      return {scratch_.data() + stage_->scratch + slot * window_slot(),
              span.encoded ? stage_->encoded_size(size) : size};
    }
    default:
      return {op_->blobs.at(offset_of(span)).data() + at, size};
  }
}

// The peer's next header, once it has come and has been found to belong to this very segment of this very call.
const Header* Runner::expect(int peer, const Span& span, size_t segment, bool reducing) {
  const size_t at = segment * stage_->segment, size = span.whole ? 0 : std::min(stage_->segment, size_of(span) - at);
  const size_t least = std::min(size, stage_->encoded_size(size));
  const Header* header = links_.peek(peer, reducing || least <= kReadWithHeader ? least : 0);
  if (!header) return nullptr;
  if (header->id != op_->place || header->signature != op_->signature() ||
      (!span.whole && header->total != size_of(span))) {
    throw Mismatch{std::min(header->id, op_->seq), op_->keyed() ? op_ : nullptr};
  }
  if (span.whole && !op_->blobs.contains(offset_of(span))) op_->add_blob(offset_of(span), header->total);
  const bool encoded = header->kind == kEncoded;
  if (header->kind > (stage_->writes_back && !reducing ? kWrittenBack : kEncoded))
    throw ProtocolError("a segment has no known form");
  if (reducing ? encoded && !stage_->codec : encoded != span.encoded)
    throw ProtocolError("a segment is in the wrong codec");
  const size_t plain = std::min(stage_->segment, size_of(span) - at);
  if (header->size != (encoded ? stage_->encoded_size(plain) : plain))
    throw ProtocolError("a segment has the wrong size");
  return header;
}

bool Runner::take_snapshot() {
  if (!op_->snapshot || snapshot_taken_ == snapshot_.size()) return false;
  const size_t size = std::min(kSnapshotStep, snapshot_.size() - snapshot_taken_);
  op_->in.read(snapshot_taken_, size, snapshot_.data() + snapshot_taken_);
  snapshot_taken_ += size;
  return true;
}

// All that the op needs at once, since each takes a round trip.
void Runner::open_links() {
  for (const Stage& stage : op_->call->plan->stages) {
    for (const Task& task : stage.outgoing) links_.open(task.peers[0]);
  }
}

bool Runner::send() {
  if (!may_run(outgoing_, incoming_)) return false;
  const Task& task = outgoing_.task();
  if (!links_.opened(task.peers[0])) open_links();
  const Region from = region(task.span, outgoing_.segment());
  SendOptions options{task.steady};
  const bool result = stage_->writes_back && task.span.buffer == Buffer::kOut;
  if (stage_->writes_back && !result)
    options.write_back = Region::of(op_->out, offset_of(task.span) + outgoing_.segment() * stage_->segment, from.size);
  const Form form = result && written_back_.front() ? kWrittenBack : task.span.encoded ? kEncoded : kPlain;
  const Header header{op_->place, op_->signature(), size_of(task.span), static_cast<uint32_t>(from.size), form};
  if (!links_.send(task.peers, header, form == kWrittenBack ? Region{} : from, options)) {
    waits_.push_back({task.peers[0], true});
    return false;
  }
  if (result) written_back_.pop_front();
  return true;
}

bool Runner::receive() {
  if (!may_write()) return false;
  const Task& task = incoming_.task();
  const int peer = task.inputs[0].peer;
  const size_t segment = incoming_.segment();
  const Header* header = expect(peer, task.span, segment, false);
  const Region into = header ? region(task.span, segment) : Region{};
  if (header && header->kind == kWrittenBack) return links_.release(peer), links_.take_back(peer, &into), true;
  if (header && links_.receive(peer, into)) {
    if (stage_->writes_back) links_.take_back(peer, nullptr);
    return true;
  }
  waits_.push_back({peer, false});
  return false;
}

bool Runner::reduce() {
  const Task& task = incoming_.task();
  const size_t segment = incoming_.segment();
  combiner_.inputs.clear();
  // Field by field, since copying a whole operand just after it was written stalls the processor.
  const auto add = [&](const Region& region, bool encoded) {
    auto& [into, is_encoded] = combiner_.inputs.emplace_back();
    into.data = region.data, into.size = region.size, into.memory = region.memory, into.offset = region.offset;
    is_encoded = encoded;
  };
  for (const auto& [peer, span] : task.inputs) {
    const Header* header = peer < 0 ? nullptr : expect(peer, task.span, segment, true);
    if (peer < 0) {
      add(region(span, segment), span.encoded);
    } else if (const char* payload = header ? links_.payload(peer) : nullptr) {
      add({const_cast<char*>(payload), header->size}, header->kind == kEncoded);
    } else {
      waits_.push_back({peer, false});
    }
  }
  if (combiner_.inputs.size() < task.inputs.size() || !may_write()) return false;
  const StandardFloatMode mode;
  const size_t size = std::min(stage_->segment, size_of(task.span) - segment * stage_->segment);
  find_write_backs(task);
  combiner_.run(*stage_, task, region(task.span, segment), size);
  for (const auto& [peer, span] : task.inputs) {
    if (peer >= 0 && !links_.intact(peer)) return false;
  }
  for (const auto& [peer, span] : task.inputs) {
    if (peer >= 0) links_.release(peer);
  }
  if (stage_->writes_back) written_back_.push_back(!combiner_.write_backs.empty());
  return true;
}

// To all the peers or to none, since one message then serves them all.
void Runner::find_write_backs(const Task& task) {
  std::vector<char*>& places = combiner_.write_backs;
  places.clear();
  if (!stage_->writes_back) return;
  for (const auto& [peer, span] : task.inputs) {
    if (peer >= 0 && !places.emplace_back(links_.write_back(peer))) return places.clear();
  }
}

bool Runner::copy() {
  if (!may_write()) return false;
  const Task& task = incoming_.task();
  const Region from = region(task.inputs[0].span, incoming_.segment());
  region(task.span, incoming_.segment()).write(from.gathered(staging_));
  return true;
}

bool Runner::take() {
  const Task::Kind kind = incoming_.task().kind;
  return kind == Task::kReduce ? reduce() : kind == Task::kReceive ? receive() : copy();
}

bool Runner::advance() {
  waits_.clear();
  if (take_snapshot()) return true;
  const uint64_t before = links_.progress();
  bool stepped = false;
  const auto step = [&](Cursor& cursor) {
    const size_t size = std::min(stage_->segment, size_of(cursor.task().span));
    ++cursor.index;
    seek(cursor);
    stepped = true;
    return std::max(size, kLeastCharged);
  };
  for (size_t run = 0; run < kRun && !outgoing_.done() && send();) run += step(outgoing_);
  for (size_t run = 0; run < kRun && !incoming_.done() && take();) {
    run += step(incoming_);
    if (!outgoing_.done()) break;  // a send may have waited for this
  }
  links_.flush();
  if (outgoing_.done() && incoming_.done() && links_.loans_returned(waits_)) {
    enter(stage_ - op_->call->plan->stages.data() + 1);
    return true;
  }
  return stepped || links_.progress() != before;
}

}  // namespace aiocoll
