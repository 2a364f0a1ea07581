// Hands a state's bytes to Python uncopied, as parts that each give their own memory back.
#include <sys/mman.h>

#include "python/binding.h"

namespace nb = nanobind;

namespace aiocoll {
namespace {

struct BlobHandle {
  std::shared_ptr<Bytes> bytes;
  size_t taken = 0;  // parts come in order, so that no two share a byte
  // By offset and size. They keep the blob whole, so that unpacking it can start again, or it can be put back.
  std::map<std::pair<size_t, size_t>, nb::object> parts;
};

// So that one small array does not keep a whole model in memory.
class Part {
 public:
  Part(BlobHandle& blob, size_t offset, size_t size) : whole_(blob.bytes), size_(size) {
    if (offset < blob.taken || offset > whole_->size() || size > whole_->size() - offset) {
      throw std::invalid_argument("an array lies outside its place");
    }
    data_ = whole_->data() + offset;
    blob.taken = offset + size;
  }
  Part(const Part&) = delete;
  ~Part() { advise_whole_pages(data_, size_, MADV_DONTNEED); }

  static int get_buffer(PyObject* self, Py_buffer* view, int flags) {
    const Part& part = *nb::inst_ptr<Part>(self);
    return PyBuffer_FillInfo(view, self, part.data_, part.size_, 0, flags);
  }

 private:
  const std::shared_ptr<Bytes> whole_;
  const size_t size_;
  char* data_;
};

}  // namespace

nb::object adopt_blob(Bytes bytes) { return nb::cast(BlobHandle{std::make_shared<Bytes>(std::move(bytes))}); }

Bytes copy_blob(nb::handle blob) {
  const Bytes& bytes = *nb::cast<BlobHandle&>(blob).bytes;
  Bytes copy = Bytes::for_arrays(bytes.size());
  std::copy_n(bytes.data(), bytes.size(), copy.data());
  return copy;
}

void bind_blob(nb::module_& module) {
  static PyType_Slot slots[] = {{Py_bf_getbuffer, reinterpret_cast<void*>(Part::get_buffer)}, {0, nullptr}};
  nb::class_<Part>(module, "Part", nb::type_slots(slots));
  nb::class_<BlobHandle>(module, "Blob").def("take", [](BlobHandle& self, size_t offset, size_t size) {
    nb::object& part = self.parts[{offset, size}];
    if (!part.is_valid()) part = nb::cast(new Part(self, offset, size), nb::rv_policy::take_ownership);
    return part;
  });
}

}  // namespace aiocoll
