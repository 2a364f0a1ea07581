// Runs one collective's stages over the links, by the rules in plan.py. Guarded by the group's lock.
#pragma once

#include "calls/backend_queue.h"
#include "collectives/combiner.h"
#include "links/links.h"

namespace aiocoll {

// A message belongs to another call than the one that met it.
struct Mismatch {
  uint64_t seq;
  const Op* keyed = nullptr;  // which has no such number
};

class Runner {
 public:
  explicit Runner(Links& links) : links_(links) {}
  void begin(Op& op);
  // Moves a large segment or a run of small ones in each direction, and says whether anything moved. Throws Mismatch.
  bool advance();
  // Lets go of the op and its arrays.
  void reset();
  void free_memory();

  bool running() const { return op_; }
  bool finished() const { return !stage_; }
  const std::vector<Wait>& waits() const { return waits_; }

 private:
  struct Cursor {
    const std::vector<Task>* tasks;
    size_t tick, index;
    bool done() const { return tick == SIZE_MAX; }
    const Task& task() const { return (*tasks)[index]; }
    size_t segment() const { return tick - task().delay; }
  };
  void offer_counts();
  void use_counts();
  void enter(size_t stage);
  void seek(Cursor& cursor) const;
  bool may_run(const Cursor& cursor, const Cursor& other) const;
  bool may_write() const;
  size_t window_slot() const { return std::max(stage_->segment, stage_->encoded_size(stage_->segment)); }
  size_t offset_of(const Span& span) const { return values_[span.offset]; }
  size_t size_of(const Span& span) const;
  Region region(const Span& span, size_t segment) const;
  const Header* expect(int peer, const Span& span, size_t segment, bool reducing);
  bool take_snapshot();
  void open_links();
  bool send();
  bool receive();
  bool reduce();
  void find_write_backs(const Task& task);
  bool copy();
  bool take();

  Links& links_;
  Op* op_ = nullptr;
  const size_t* values_ = nullptr;  // of the plan's formulas
  Lengths found_;                   // for a plan that finds counts
  const Stage* stage_ = nullptr;
  Cursor outgoing_{}, incoming_{};
  std::vector<Wait> waits_;
  Combiner combiner_;
  std::deque<bool> written_back_;  // for each segment that has been reduced, and has yet to be sent back
  Bytes scratch_, snapshot_, staging_;
  size_t snapshot_taken_ = 0;
};

}  // namespace aiocoll
