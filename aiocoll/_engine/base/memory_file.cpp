#include "base/memory_file.h"

#include <fcntl.h>
#include <sys/stat.h>
#include <sys/syscall.h>

#include <algorithm>

namespace aiocoll {

Fd nameless_file(const char* label) {
  constexpr unsigned kCloseOnExec = 1;  // glibc names this flag, and wraps the call, only from 2.27
  Fd file(checked(syscall(SYS_memfd_create, label, kCloseOnExec), "cannot create shared memory"));
  checked(fchmod(file.get(), 0600), "fchmod");
  return file;
}

int make_pages(const Fd& file, uint64_t offset, uint64_t size) {
  constexpr uint64_t kStep = 4 << 20;  // a signal undoes the whole of a call
  for (uint64_t end = offset + size; offset < end;) {
    const int error = posix_fallocate(file.get(), offset, std::min(kStep, end - offset));
    if (error && error != EINTR) return error;
    if (!error) offset += kStep;
  }
  return 0;
}

size_t size_of(const Fd& file) {
  struct stat status;
  checked(fstat(file.get(), &status), "fstat");
  return status.st_size;
}

char* map_shared(const Fd& file, size_t size, uint64_t offset) {
  void* base = mmap(nullptr, size, PROT_READ | PROT_WRITE, MAP_SHARED, file.get(), offset);
  checked(base == MAP_FAILED ? -1 : 0, "cannot map shared memory");
  madvise(base, size, MADV_DONTFORK);
  return static_cast<char*>(base);
}

}  // namespace aiocoll
