// A call's arguments, read as far as its checks depend on them. Two calls with one key pass the same checks, if their
// numbers are equal too, or else fit as fitting.h says.
#pragma once

#include <array>
#include <span>
#include <vector>

#include "base/memory.h"
#include "python/calling.h"

namespace aiocoll {

// Words, and their hash.
struct Words {
  uint64_t hash = 0;
  std::vector<int64_t> words;

  bool operator==(const Words&) const = default;
  void add(uint64_t word) {
    words.push_back(word);
    hash = (hash ^ word ^ (hash >> 29)) * 0x9E3779B97F4A7C15;
  }
  void clear() {
    words.clear();
    hash = 0;
  }
};

class Arguments {
 public:
  // An array among them.
  struct Leaf {
    nanobind::object array, storage;  // only a tensor has a storage
    char* data;
    size_t size, itemsize;
    size_t shape_at, axes;      // among the numbers
    std::vector<Axis> strided;  // its axes, unless it is contiguous

    void append_to(Memory& memory) const {
      strided.empty() ? memory.append(data, size) : memory.append(data, itemsize, strided);
    }
    // The least and the greatest address that it spans.
    std::pair<char*, char*> bounds() const;
  };
  enum Counts { kCounts, kSendCounts, kRecvCounts };

  Words key;
  Words numbers;  // the arrays' lengths, the counts and the tag
  std::vector<Leaf> leaves;
  uint64_t tag = 0;
  std::string call_key;  // its `key`, as in a Record

  static void import_numpy();
  // `calls` is the method's `self`, which describes arrays on a GPU.
  void begin(nanobind::handle calls) {
    calls_ = calls;
    key.clear();
    numbers.clear();
    counts_ = {};
    tag = 0;
    call_key.clear();
  }

  // Each is false for what the key cannot describe. Such a call is left to Python, which also finds any error.
  bool read(PyObject* value);
  bool read_array(PyObject* value);
  bool read_counts(Counts which, PyObject* value);
  bool read_tag(PyObject* value);
  bool read_call_key(PyObject* value);
  // Its message becomes a leaf.
  bool read_object(PyObject* value);
  bool disjoint() const;

  std::span<const int64_t> shape_of(const Leaf& leaf) const {
    return std::span(numbers.words).subspan(leaf.shape_at, leaf.axes);
  }
  // Empty if they were not given.
  std::span<const int64_t> counts(Counts which) const {
    return std::span(numbers.words).subspan(counts_[which].first, counts_[which].second);
  }

 private:
  enum Tag : uint64_t { kNone, kInteger, kText, kSequence, kMapping, kNumpy, kTensor, kOnDevice, kCupy, kNumbers };
  bool read_item(PyObject* value);
  bool read_integer(PyObject* value);
  bool read_number(PyObject* value);
  bool read_text(PyObject* value);
  bool read_numpy(PyObject* value);
  bool read_tensor(nanobind::handle tensor);
  bool read_cuda_tensor(nanobind::handle tensor);
  bool read_on_device(nanobind::handle array);

  nanobind::handle calls_;
  std::array<std::pair<size_t, size_t>, 3> counts_;  // where each starts among the numbers, and its length
};

// Returns an array on the CPU of the same kind and dtype, with this shape.
nanobind::object empty_like(const Arguments::Leaf& leaf, std::span<const int64_t> shape);

// Whether holding this source or target of a call is enough to keep its memory, so that it needs no pins.
bool keeps_its_memory(nanobind::handle arrays);

// Tells autograd that a tensor is written to, so that a gradient which needs its old values is refused.
void increment_version(nanobind::handle tensor);

}  // namespace aiocoll
