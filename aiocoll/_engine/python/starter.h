// The one way in which a call reaches the engine, whether Python has just checked it or it is a repeated one.
#pragma once

#include "python/py_backend.h"
#include "python/py_completion.h"
#include "python/py_queue.h"

namespace aiocoll {

// Takes what one call needs and the next can use again. It is away meanwhile, since Python may make another call.
template <class Scratch>
class Borrowed {
 public:
  explicit Borrowed(std::unique_ptr<Scratch>& home)
      : home_(home), scratch_(home ? std::move(home) : std::make_unique<Scratch>()) {}
  ~Borrowed() { home_ = std::move(scratch_); }
  Scratch* operator->() const { return scratch_.get(); }

 private:
  std::unique_ptr<Scratch>&home_, scratch_;
};

// The compiled half of starter.py's class, whose object each method gets as `calls`. native.pyi has the rest.
class Starter {
 public:
  Starter(const GroupHandle& group, nanobind::object dispatcher, nanobind::object completion_type)
      : group_(group), dispatcher_(dispatcher), completion_type_(completion_type) {}

  void give_values() { gives_values_ = true; }
  void give_futures(nanobind::object scope);
  nanobind::object start(nanobind::handle calls, nanobind::handle program, nanobind::handle source,
                         nanobind::handle target, int flags, Seconds timeout, nanobind::handle result,
                         nanobind::bytes key);
  nanobind::object fail(nanobind::handle calls, nanobind::handle program);

  // For the collector: its waiter leads to a loop, and the loop's tasks back to it.
  int traverse(visitproc visit, void* arg) const;
  void clear() { spare_.reset(); }

 private:
  struct Scratch {
    std::unique_ptr<Op> op;
    std::shared_ptr<Completion> completion;   // the op's
    nanobind::object waiter, loop, keywords;  // the last makes a future of that loop
    nanobind::handle queue;                   // the waiter's
    std::pair<uint64_t, uint64_t> step;       // in which the loop was last seen to run
  };

 protected:
  // One call: give `op` its arrays, `start` it, and return its `result_on_the_spot`, or else `hand_over`.
  class Attempt {
   public:
    Attempt(Starter& starter, nanobind::handle calls, const std::shared_ptr<const Call>& call);
    Op& op() const { return *scratch_->op; }
    bool has_succeeded() const { return id_ && scratch_->op; }
    // Throws Closed.
    void start(int flags, Seconds timeout, std::string_view key);
    // Likewise for a backend's operation, which it may go on to launch.
    void start_offloaded(BackendQueueHandle& backend, nanobind::handle operation, int flags, Seconds timeout,
                         std::string_view key);
    // Null unless it has succeeded, and needs no completion: the caller then gets `result`, or a future of it.
    nanobind::object result_on_the_spot(nanobind::handle result);
    // A call that has not been started fails, with its group's error.
    nanobind::object hand_over(nanobind::handle source, nanobind::handle target, int flags, nanobind::handle result);

   private:
    void find_loop();
    void make_work();
    CompletionQueueHandle& queue() const { return *nanobind::inst_ptr<CompletionQueueHandle>(scratch_->queue); }
    nanobind::object give_future(nanobind::handle handle);

    Starter& starter_;
    const nanobind::handle calls_;
    const std::shared_ptr<const Call>& call_;
    const Borrowed<Scratch> scratch_;
    uint64_t id_ = 0;
    Site* site_ = nullptr;
    nanobind::object work_;
    std::optional<nanobind::python_error> interrupt_;
  };

  const Group& group() const { return *group_.group.get(); }

 private:
  GroupHandle group_;
  const nanobind::object dispatcher_, completion_type_;
  std::unique_ptr<Scratch> spare_;
  bool gives_values_ = false;
  nanobind::object scope_, running_loop_;  // if it gives futures
};

}  // namespace aiocoll
