// Keeps a diagnosis small. In most faults nearly all ranks are in one of a few states, so one status can stand for
// many.
#pragma once

#include "control/wire.h"

namespace aiocoll {

// Hashes what a fault's message would say of a status.
uint64_t fingerprint(Status status);

// Keeps one status for each fingerprint, and lists in it the other ranks that it stands for.
std::vector<Status> merge_alike(std::vector<Status> statuses);

}  // namespace aiocoll
