// The caller's arrays, strided or many, seen as one run of bytes in index order.
#pragma once

#include <cstddef>
#include <vector>

#include "base/base.h"

namespace aiocoll {

struct Axis {
  size_t count;
  ptrdiff_t stride;
};

// Bytes of an element that belong to it. Those between its fields may be another array's.
struct Field {
  size_t offset, size;
};

// Each is a start and an end. They are left sorted.
bool any_overlap(std::vector<std::pair<char*, char*>>& extents);

class Memory {
 public:
  void append(char* data, size_t size);
  // Axes are outermost first, with strides in bytes.
  void append(char* data, size_t itemsize, std::vector<Axis> axes);
  void append(char* data, std::vector<Field> fields, std::vector<Axis> axes);
  void clear() {
    pieces_.clear();
    size_ = 0;
  }

  size_t size() const { return size_; }
  // Whether every array, here and in `other`, is contiguous, and no two of them overlap.
  bool plain(const Memory& other) const;
  // The bytes' address if they lie side by side, else null.
  char* direct(size_t offset, size_t size) const;
  // Whether they lie side by side, in pages that hold nothing but their array.
  bool owns_pages(size_t offset, size_t size) const;
  // How many bytes, from this one on, belong to the same array.
  size_t rest_of_array(size_t offset) const;
  void read(size_t offset, size_t size, char* to, bool streaming = false) const;
  void write(size_t offset, size_t size, const char* from) const;

 private:
  struct Piece {
    char* data;
    size_t start, size;
    size_t run;  // bytes at each index of the axes: side by side, or else in the fields
    std::vector<Axis> axes;
    std::vector<Field> fields;
    char* address(size_t index) const;
  };
  const Piece* find(size_t offset) const;
  template <class Move>
  void walk(size_t offset, size_t size, Move move) const;

  std::vector<Piece> pieces_;
  size_t size_ = 0;
};

// One segment: at `data`, or if that is null, scattered through `memory`.
struct Region {
  char* data = nullptr;
  size_t size = 0;
  const Memory* memory = nullptr;
  size_t offset = 0;

  static Region of(const Memory& memory, size_t offset, size_t size) {
    return {memory.direct(offset, size), size, &memory, offset};
  }
  Region part(size_t at, size_t length) const {
    return data ? Region{data + at, length, memory, offset + at} : of(*memory, offset + at, length);
  }
  void read(char* to, bool streaming = false) const;
  void write(const char* from) const;
  // The bytes side by side, gathered into `staging` if need be.
  const char* gathered(Bytes& staging) const;
};

}  // namespace aiocoll
