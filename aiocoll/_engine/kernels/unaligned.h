// Reads and writes at any address. Private to the including file, as kernel_loops.h explains.
#pragma once

#include <cstring>

namespace aiocoll {
namespace {

template <class T>
T load(const char* at) {
  T value;
  std::memcpy(&value, at, sizeof value);
  return value;
}

template <class T>
void store(char* at, T value) {
  std::memcpy(at, &value, sizeof value);
}

}  // namespace
}  // namespace aiocoll
