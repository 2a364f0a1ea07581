// A call's arguments, read as far as its checks depend on them: two calls with one key pass the same checks.
#pragma once

#include <vector>

#include "python/calling.h"

namespace aiocoll {

class Arguments {
 public:
  // A contiguous array among them.
  struct Leaf {
    nanobind::object array, storage;  // only a tensor on the CPU has a storage
    char* data;
    size_t size;
  };

  std::vector<uint64_t> key;
  uint64_t hash = 0;
  std::vector<Leaf> leaves;

  static void import_numpy();
  // `calls` is the method's `self`, which describes arrays on a GPU.
  void begin(nanobind::handle calls) {
    calls_ = calls;
    key.clear();
    hash = 0;
  }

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

  nanobind::handle calls_;
};

// Tells autograd that a tensor is written to, so that a gradient which needs its old values is refused.
void increment_version(nanobind::handle tensor);

}  // namespace aiocoll
