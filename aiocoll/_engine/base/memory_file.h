// Files that exist only in memory, for the processes of one host to share.
#pragma once

#include "base/base.h"

namespace aiocoll {

// Makes an empty file, whose label only shows in /proc. Python lacks the call if it was built against an old glibc.
Fd nameless_file(const char* label);

// Reserves the memory for part of a file. Gives an errno, or 0.
int make_pages(const Fd& file, uint64_t offset, uint64_t size);

size_t size_of(const Fd& file);

// Maps part of a file. A forked child does not get the mapping.
char* map_shared(const Fd& file, size_t size, uint64_t offset = 0);

}  // namespace aiocoll
