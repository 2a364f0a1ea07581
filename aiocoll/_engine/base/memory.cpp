#include "base/memory.h"

#include <algorithm>
#include <cstring>

#include "base/copy_race.h"
#include "kernels/kernels.h"

namespace aiocoll {
namespace {

constexpr size_t kStreamingBytes = 16 << 20;  // an output this large does not stay in the caches anyway

inline void copy_run(char* to, const char* from, size_t size, bool streaming = false) {
  if (size > 8) return copy_bytes(to, from, size, streaming);
  std::memcpy(to, from, size);
}

}  // namespace

bool any_overlap(std::vector<std::pair<char*, char*>>& extents) {
  std::ranges::sort(extents);
  return std::ranges::adjacent_find(extents, [](auto& a, auto& b) { return a.second > b.first; }) != extents.end();
}

void Memory::append(char* data, size_t size) {
  if (size) pieces_.push_back({data, std::exchange(size_, size_ + size), size, size});
}

void Memory::append(char* data, size_t itemsize, std::vector<Axis> axes) {
  size_t size = itemsize, run = itemsize;
  for (const Axis& axis : axes) size *= axis.count;
  if (size == 0) return;
  std::erase_if(axes, [](const Axis& axis) { return axis.count == 1; });
  for (; !axes.empty() && axes.back().stride == static_cast<ptrdiff_t>(run); axes.pop_back()) run *= axes.back().count;
  pieces_.push_back({data, size_, size, run, std::move(axes)});
  size_ += size;
}

void Memory::append(char* data, std::vector<Field> fields, std::vector<Axis> axes) {
  size_t run = 0;
  for (const Field& field : fields) run += field.size;
  size_t size = run;
  for (const Axis& axis : axes) size *= axis.count;
  if (size == 0) return;
  if (axes.empty()) axes.push_back({1, 0});  // a piece with no axes is taken to be contiguous
  pieces_.push_back({data, size_, size, run, std::move(axes), std::move(fields)});
  size_ += size;
}

char* Memory::Piece::address(size_t index) const {
  char* found = data;
  for (auto axis = axes.rbegin(); axis != axes.rend(); index /= axis->count, ++axis) {
    found += static_cast<ptrdiff_t>(index % axis->count) * axis->stride;
  }
  return found;
}

bool Memory::plain(const Memory& other) const {
  if (pieces_.size() == 1 && other.pieces_.empty()) return pieces_[0].axes.empty();
  std::vector<std::pair<char*, char*>> extents;
  extents.reserve(pieces_.size() + other.pieces_.size());
  for (const Memory* memory : {this, &other}) {
    for (const Piece& piece : memory->pieces_) {
      if (!piece.axes.empty()) return false;
      extents.emplace_back(piece.data, piece.data + piece.size);
    }
  }
  return !any_overlap(extents);
}

const Memory::Piece* Memory::find(size_t offset) const {
  if (pieces_.size() == 1) return pieces_.data();
  return &*std::prev(std::ranges::upper_bound(pieces_, offset, {}, &Piece::start));
}

char* Memory::direct(size_t offset, size_t size) const {
  if (size == 0) return nullptr;
  const Piece& piece = *find(offset);
  return piece.axes.empty() && offset + size <= piece.start + piece.size ? piece.data + (offset - piece.start)
                                                                         : nullptr;
}

bool Memory::owns_pages(size_t offset, size_t size) const {
  const auto start = reinterpret_cast<uintptr_t>(direct(offset, size));
  if (!start) return false;
  const Piece& piece = *find(offset);
  const auto array = reinterpret_cast<uintptr_t>(piece.data);
  return start >= round_up_to_page(array) && round_up_to_page(start + size) <= array + piece.size;
}

size_t Memory::rest_of_array(size_t offset) const {
  const Piece& piece = *find(offset);
  return piece.start + piece.size - offset;
}

// Calls move(address, bytes) for each run, in order.
template <class Move>
void Memory::walk(size_t offset, size_t size, Move move) const {
  if (size == 0) return;
  for (const Piece* piece = find(offset); size; ++piece) {
    size_t at = offset - piece->start, left = std::min(size, piece->size - at);
    offset += left;
    size -= left;
    if (piece->axes.empty()) {
      move(piece->data + at, left);
      continue;
    }
    const size_t run = piece->run;
    for (size_t index = at / run, skipped = at % run; left && !piece->fields.empty(); ++index) {
      char* element = piece->address(index);
      for (const Field& field : piece->fields) {
        const size_t from = std::min(skipped, field.size), bytes = std::min(left, field.size - from);
        move(element + field.offset + from, bytes);
        skipped -= from;
        left -= bytes;
      }
    }
    const Axis inner = piece->axes.back();
    while (left) {
      const size_t index = at / run, within = at % run;
      const size_t runs = within ? 0 : std::min(left / run, inner.count - index % inner.count);
      char* address = piece->address(index);
      auto row = [&](size_t bytes) {
        for (size_t i = 0; i < runs; ++i) move(address + static_cast<ptrdiff_t>(i) * inner.stride, bytes);
      };
      const size_t moved = runs ? runs * run : std::min(left, run - within);
      // A constant size turns the copy into one instruction.
      if (!runs) {
        move(address + within, moved);
      } else if (run == 4) {
        row(4);
      } else if (run == 8) {
        row(8);
      } else {
        row(run);
      }
      at += moved;
      left -= moved;
    }
  }
}

void Memory::read(size_t offset, size_t size, char* to, bool streaming) const {
  walk(offset, size, [=](const char* from, size_t bytes) mutable {
    copy_run(std::exchange(to, to + bytes), from, bytes, streaming);
  });
}

void Memory::write(size_t offset, size_t size, const char* from) const {
  walk(offset, size, [=](char* to, size_t bytes) mutable { copy_run(to, std::exchange(from, from + bytes), bytes); });
}

void Region::read(char* to, bool streaming) const {
  if (size == 0 || data == to) return;
  if (data) {
    copy_bytes(to, data, size, streaming);
  } else {
    memory->read(offset, size, to, streaming);
  }
}

void Region::write(const char* from) const {
  if (size == 0 || data == from) return;
  if (!data) return memory->write(offset, size, from);
  if (!memory || memory->size() < kStreamingBytes) return copy_bytes(data, from, size);
  static constinit thread_local CopyRace race(1);
  race.run(size, [&](bool streaming) { copy_bytes(data, from, size, streaming); });
}

const char* Region::gathered(Bytes& staging) const {
  if (data) return data;
  read(staging.at_least(size));
  return staging.data();
}

}  // namespace aiocoll
