// Reads Python's side of a call into the engine's: its program, its arrays and where it was made. Needs the GIL.
#pragma once

#include <nanobind/nanobind.h>

#include "core/op.h"

namespace aiocoll {

struct CallHandle {
  std::shared_ptr<Call> call;
};

void bind_call(nanobind::module_& module);

// Appends an array, a list of arrays, or for None nothing. False if one must be written and cannot be.
bool append_arrays(Memory& memory, nanobind::handle arrays, bool writable);

// The innermost frame of the user's own code.
Site call_site();

}  // namespace aiocoll
