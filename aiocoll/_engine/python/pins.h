// Keeps the memory under a call's arrays from being taken away. Holding an array is not enough: a tensor's storage can
// be resized, and the buffer under a NumPy array closed or resized. It is compiled because a Ctrl-C half way through
// locking a storage would free its memory.
#pragma once

#include <memory>
#include <vector>

#include "python/calling.h"

namespace aiocoll {

class Pins {
 public:
  // A buffer refuses to close or resize while it is exported. Any other owner is left alone.
  void add_buffer(nanobind::handle owner);
  // torch can only forbid resizing for ever, which FSDP could not live with. So the storage swaps its contents for
  // those of `stand_in_for(storage)`, which points to the same memory but neither owns it nor can be resized.
  void add_storage(nanobind::handle storage, nanobind::handle stand_in_for);
  // Whether all the memory has stayed in place, as it may not where torch has no such stand-in.
  bool release();

 private:
  class StorageLock;

  std::vector<nanobind::object> exports_;
  std::vector<std::shared_ptr<StorageLock>> storages_;
  bool in_place_ = true;
};

}  // namespace aiocoll
