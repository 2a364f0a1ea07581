// Messages through shared memory. Each rank owns a file in which it publishes: a segment is written once to the outbox,
// and a cell that points to it goes to the queue of every reader. Readers write back only how many cells they used.
// The first rank to send makes its file and passes it to the rest of its host, and each of them answers with its own.
//
// A segment in the sender's heap (heap.h) is instead lent: it is read where it lies, once the reader has been given
// that file. A cell can also name a place in the heap for the reader to write its reduction back to. The reader says
// that it is writing and then looks for a recall, and a rank whose group breaks recalls and then looks for writers. So
// either nothing is written, or the owner knows which pages to withdraw from under the writer.
//
// Between two ranks, any other large segment gets its reduction back in its own slot of the outbox, which saves a copy.
#pragma once

#include "links/shared_file.h"

namespace aiocoll {

// `peers` are the other ranks on this host.
Transports shm_links(int rank, const std::vector<int>& peers);

}  // namespace aiocoll
