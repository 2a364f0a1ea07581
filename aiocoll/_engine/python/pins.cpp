#include "python/pins.h"

#include <algorithm>
#include <unordered_map>

namespace nb = nanobind;

namespace aiocoll {

// Shared by the calls on one storage.
class Pins::StorageLock {
 public:
  static std::shared_ptr<StorageLock> of(nb::handle storage, nb::handle stand_in_for) {
    if (auto lock = current(storage)) return lock;
    nb::object stand_in = result_of(PyObject_CallOneArg, stand_in_for.ptr(), storage.ptr());
    if (auto lock = current(storage)) return lock;  // another thread may have run meanwhile
    auto lock = std::make_shared<StorageLock>(storage, std::move(stand_in));
    locks_[storage.ptr()] = lock;
    return lock;
  }

  StorageLock(nb::handle storage, nb::object stand_in)
      : storage_(nb::borrow(storage)), stand_in_(std::move(stand_in)), place_(place()) {
    swap();
  }

  ~StorageLock() {
    const nb::error_scope raised;
    if (const auto found = locks_.find(storage_.ptr()); found != locks_.end() && found->second.expired()) {
      locks_.erase(found);
    }
    try {
      if (in_place()) swap();
    } catch (nb::python_error& error) {
      stand_in_.release();  // it may still own the memory
      error.discard_as_unraisable(storage_);
    }
  }

  bool in_place() const { return place() == place_; }

 private:
  using Place = std::pair<size_t, size_t>;

  static std::shared_ptr<StorageLock> current(nb::handle storage) {
    const auto found = locks_.find(storage.ptr());
    const auto lock = found == locks_.end() ? nullptr : found->second.lock();
    return lock && lock->in_place() ? lock : nullptr;
  }

  Place place() const {
    return {nb::cast<size_t>(call_method(storage_, NAME(data_ptr))),
            nb::cast<size_t>(call_method(storage_, NAME(nbytes)))};
  }

  void swap() {
    if (!stand_in_.is_none()) call_method(storage_, NAME(_swap_data_ptr_), stand_in_);
  }

  // Never freed: by the time static objects are destroyed, Python has gone.
  static inline auto& locks_ = *new std::unordered_map<PyObject*, std::weak_ptr<StorageLock>>;
  nb::object storage_, stand_in_;
  const Place place_;
};

void Pins::add_buffer(nb::handle owner) {
  if (PyObject* view = PyMemoryView_FromObject(owner.ptr())) return exports_.push_back(nb::steal(view));
  if (!PyErr_ExceptionMatches(PyExc_Exception)) throw nb::python_error();
  PyErr_Clear();
}

void Pins::add_storage(nb::handle storage, nb::handle stand_in_for) {
  auto lock = StorageLock::of(storage, stand_in_for);
  storages_.push_back(std::move(lock));
}

bool Pins::release() {
  const auto exports = std::exchange(exports_, {});
  const auto storages = std::exchange(storages_, {});
  in_place_ &= std::ranges::all_of(storages, &StorageLock::in_place);
  return in_place_;
}

}  // namespace aiocoll
