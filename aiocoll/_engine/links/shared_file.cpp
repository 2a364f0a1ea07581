#include "links/shared_file.h"

namespace aiocoll {

Fd SharedFile::create(Purpose purpose, size_t slots) {
  Fd file = nameless_file("aiocoll");
  const size_t start = notice_at(purpose, slots);
  checked(-(errno = make_pages(file, start, size_for(purpose, slots) - start)), "cannot reserve shared memory");
  return file;
}

SharedFile::SharedFile(const Fd& file, Purpose purpose, size_t slots)
    : notice_at_(notice_at(purpose, slots)), size_(size_for(purpose, slots)) {
  if (size_of(file) < size_) throw ProtocolError("a shared file is too small");
  base_ = map_shared(file, size_);
}

void SharedFile::reserve(size_t& reserved, const char* end) {
  constexpr int kPopulateWrite = 23;
  if (end <= base_ + reserved) return;
  const size_t wanted = round_up_to_page(end - base_);
  if (madvise(base_ + reserved, wanted - reserved, kPopulateWrite) && errno != EINVAL) throw std::bad_alloc();
  reserved = wanted;
}

size_t SharedFile::notice_at(Purpose purpose, size_t slots) {
  return kOutboxBytes[purpose] * (purpose == kMail ? slots : 1);
}

size_t SharedFile::size_for(Purpose purpose, size_t slots) {
  return notice_at(purpose, slots) + sizeof(Notice) + slots * sizeof(CellQueue);
}

}  // namespace aiocoll
