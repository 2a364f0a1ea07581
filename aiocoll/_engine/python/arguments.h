// A call's arguments, read as far as its checks depend on them: two calls with one key pass the same checks.
#pragma once

#include <memory_resource>
#include <vector>

#include "python/binding.h"

namespace aiocoll {

class Arguments {
 public:
  // A contiguous array among them.
  struct Leaf {
    nanobind::object array, storage;  // only a tensor on the CPU has a storage
    char* data;
    size_t size;
  };

  // `calls` is the method's `self`, which describes arrays on a GPU.
  explicit Arguments(nanobind::handle calls);
  static void import_numpy();

  // Each is false for what the key cannot describe. Such a call is left to Python, which also finds any error.
  bool read(PyObject* value);
  bool read_array(PyObject* value);
  bool disjoint() const;

  void add(uint64_t word) {
    key.push_back(word);
    hash = (hash ^ word ^ (hash >> 29)) * 0x9E3779B97F4A7C15;
  }

 private:
  enum Tag : uint64_t { kNone, kInteger, kText, kSequence, kMapping, kNumpy, kTensor, kOnDevice };
  bool read_item(PyObject* value);
  bool read_integer(PyObject* value);
  bool read_text(PyObject* value);
  bool read_numpy(PyObject* value);
  bool read_tensor(nanobind::handle tensor);
  bool read_on_device(nanobind::handle array);

  const nanobind::handle calls_;
  char room_[768];  // so that most calls allocate nothing
  std::pmr::monotonic_buffer_resource memory_{room_, sizeof room_};

 public:
  std::pmr::vector<uint64_t> key{&memory_};
  std::pmr::vector<Leaf> leaves{&memory_};
  uint64_t hash = 0;
};

// The name, interned once. It is never freed.
#define NAME(name)                                                       \
  ([] {                                                                  \
    static PyObject* const interned = PyUnicode_InternFromString(#name); \
    return interned;                                                     \
  }())

inline nanobind::object owned(PyObject* result) {
  if (!result) throw nanobind::python_error();
  return nanobind::steal(result);
}

}  // namespace aiocoll
