// Hands Python the memory for an array of `group.empty`.
#include "links/heap.h"
#include "links/shared_file.h"
#include "python/binding.h"
#include "python/calling.h"

namespace nb = nanobind;

namespace aiocoll {
namespace {

struct SharedPages {
  char* const data;
  const size_t size;
  SharedPages(char* data, size_t size) : data(data), size(size) {}
  SharedPages(const SharedPages&) = delete;
  ~SharedPages() { Heap::get().free(data, size); }

  static int get_buffer(PyObject* self, Py_buffer* view, int flags) {
    const SharedPages& pages = *nb::inst_ptr<SharedPages>(self);
    return PyBuffer_FillInfo(view, self, pages.data, pages.size, 0, flags);
  }
};

SharedPages* shared_pages(size_t size) {
  char* data = size < kSmallestLoan ? nullptr : without_gil([&] { return Heap::get().allocate(size); });
  return data ? new SharedPages(data, size) : nullptr;
}

}  // namespace

void bind_heap(nb::module_& module) {
  Heap::get();  // now, or a fork could find another thread in the middle of making it
  static PyType_Slot slots[] = {{Py_bf_getbuffer, reinterpret_cast<void*>(SharedPages::get_buffer)}, {0, nullptr}};
  nb::class_<SharedPages>(module, "SharedPages", nb::type_slots(slots));
  module.def("shared_pages", shared_pages);
}

}  // namespace aiocoll
