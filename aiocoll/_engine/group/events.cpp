#include "group/events.h"

namespace aiocoll {

void GroupEventQueue::push(uint64_t group, GroupEvent event) {
  std::lock_guard lock(mutex_);
  entries_.push_back({group, std::move(event)});
  if (entries_.size() == 1 && bell_) eventfd_write(bell_.get(), 1);
}

std::vector<GroupEventQueue::Entry> GroupEventQueue::take() {
  std::lock_guard lock(mutex_);
  if (eventfd_t count; bell_) eventfd_read(bell_.get(), &count);
  return std::exchange(entries_, {});
}

void GroupEventQueue::close() {
  std::lock_guard lock(mutex_);
  bell_ = Fd();
}

}  // namespace aiocoll
