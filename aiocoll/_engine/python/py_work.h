// The compiled half of work.py's `Work`: how one is made, awaited and ended.
#pragma once

#include "python/py_completion.h"

namespace aiocoll {

// `keywords` name the loop.
nanobind::object new_work(nanobind::handle keywords);
// A new one gets either its result, or its call. `queue` then holds it from that one's end until settle().
void give_result(nanobind::handle work, nanobind::handle result);
void give_call(nanobind::handle work, nanobind::handle call, nanobind::handle queue);

bool is_work(nanobind::handle entry);
// Ends a future as its call has ended, and runs its callbacks. If it raises, it is safe to repeat.
void settle(nanobind::handle work);

}  // namespace aiocoll
