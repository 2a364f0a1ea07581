#include "python/arguments.h"

#define NPY_NO_DEPRECATED_API NPY_2_0_API_VERSION
#define NPY_TARGET_VERSION NPY_2_0_API_VERSION
#include <numpy/arrayobject.h>

#include <algorithm>
#include <charconv>

#include "collectives/meetings.h"
#include "python/py_objects.h"

namespace nb = nanobind;

namespace aiocoll {
namespace {

// Never freed: by the time static objects are destroyed, Python has gone.
PyTypeObject *tensor_type, *parameter_type;

PyTypeObject* kept_type(nb::object type) { return reinterpret_cast<PyTypeObject*>(type.release().ptr()); }

// Other subclasses may stand for anything. torch is never imported for this.
bool is_plain_tensor(PyObject* value) {
  if (!parameter_type) {
    const nb::object torch = nb::steal(PyImport_GetModule(NAME(torch)));
    if (!torch.is_valid()) return false;
    tensor_type = kept_type(torch.attr("Tensor"));
    parameter_type = kept_type(torch.attr("nn").attr("Parameter"));
  }
  return Py_IS_TYPE(value, tensor_type) || Py_IS_TYPE(value, parameter_type);
}

bool is_true(nb::handle value) { return value.ptr() == Py_True; }

size_t as_size(nb::handle value) {
  const size_t size = PyLong_AsSize_t(value.ptr());
  if (size == SIZE_MAX) throw nb::python_error();
  return size;
}

bool is_integer(PyObject* value) {
  return PyLong_CheckExact(value) || PyObject_TypeCheck(value, &PyIntegerArrType_Type);
}

int64_t as_integer(PyObject* value) {
  const long long number = PyLong_AsLongLong(value);
  if (number == -1 && PyErr_Occurred()) throw nb::python_error();
  return number;
}

// As check_output() in operands.py judges it.
bool overlaps_itself(const Arguments::Leaf& leaf) {
  std::vector<Axis> axes = leaf.strided;
  std::ranges::sort(axes, {}, [](const Axis& axis) { return std::abs(axis.stride); });
  size_t extent = leaf.itemsize;
  for (const auto [count, stride] : axes) {
    if (count > 1 && static_cast<size_t>(std::abs(stride)) < extent) return true;
    extent += std::abs(stride) * (count - 1);
  }
  return false;
}

}  // namespace

std::pair<char*, char*> Arguments::Leaf::bounds() const {
  std::pair found(data, data + (strided.empty() ? size : itemsize));
  for (const auto [count, stride] : strided)
    (stride < 0 ? found.first : found.second) += stride * static_cast<ptrdiff_t>(count - 1);
  return found;
}

nb::object empty_like(const Arguments::Leaf& leaf, std::span<const int64_t> shape) {
  if (leaf.storage.is_valid()) {
    nb::list lengths;
    for (const int64_t length : shape) lengths.append(length);
    return call_method(leaf.array, NAME(new_empty), lengths);
  }
  PyArray_Descr* dtype = PyArray_DESCR(reinterpret_cast<PyArrayObject*>(leaf.array.ptr()));
  Py_INCREF(dtype);
  return result_of(PyArray_Empty, shape.size(), shape.data(), dtype, false);
}

bool keeps_its_memory(nb::handle arrays) {
  const auto is_safe = [](nb::handle array) {
    PyObject* owner = array.ptr();
    while (owner && PyArray_CheckExact(owner)) owner = PyArray_BASE(reinterpret_cast<PyArrayObject*>(owner));
    return !owner || PyBytes_CheckExact(owner);
  };
  if (!PyList_CheckExact(arrays.ptr())) return arrays.is_none() || is_safe(arrays);
  for (nb::handle array : nb::borrow<nb::list>(arrays)) {
    if (!is_safe(array)) return false;
  }
  return true;
}

void increment_version(nb::handle tensor) {
  static PyObject* const increment =
      nb::object(nb::module_::import_("torch._C").attr("_increment_version")).release().ptr();
  result_of(PyObject_CallOneArg, increment, nb::make_tuple(tensor).ptr());
}

void Arguments::import_numpy() {
  if (PyArray_ImportNumPyAPI() < 0) throw nb::python_error();
}

// Reading an item can run Python, and another thread with it, so the container may change meanwhile.
bool Arguments::read(PyObject* value) {
  if (PyList_CheckExact(value) || PyTuple_Check(value)) {
    const Py_ssize_t length = Py_SIZE(value);
    key.add(kSequence | length << 8);
    for (Py_ssize_t i = 0; i < length; ++i) {
      if (Py_SIZE(value) != length || !read_item(nb::borrow(PySequence_Fast_GET_ITEM(value, i)).ptr())) return false;
    }
    return true;
  }
  if (!PyDict_CheckExact(value) && !PyODict_CheckExact(value)) return read_item(value);
  key.add(kMapping | PyDict_GET_SIZE(value) << 8);
  PyObject *name, *item;
  for (Py_ssize_t at = 0; PyDict_Next(value, &at, &name, &item);) {
    const nb::object held = nb::borrow(item);
    if (!(PyLong_CheckExact(name) ? read_integer(name) : read_text(name)) || !read_item(item)) return false;
  }
  return true;
}

bool Arguments::read_item(PyObject* value) {
  if (PyArray_CheckExact(value)) return read_numpy(value);
  if (value == Py_None) return key.add(kNone), true;
  if (PyUnicode_CheckExact(value)) return read_text(value);
  if (is_integer(value)) return read_integer(value);
  return read_array(value);
}

bool Arguments::read_array(PyObject* value) {
  if (PyArray_CheckExact(value)) return read_numpy(value);
  if (!is_plain_tensor(value)) return read_on_device(value);
  return is_true(attribute(value, NAME(is_cpu))) ? read_tensor(value) : read_cuda_tensor(value);
}

bool Arguments::read_integer(PyObject* value) {
  key.add(kInteger);
  key.add(as_integer(value));
  return true;
}

// One that is not negative.
bool Arguments::read_number(PyObject* value) {
  if (is_integer(value)) numbers.add(as_integer(value));
  return is_integer(value) && numbers.words.back() >= 0;
}

bool Arguments::read_tag(PyObject* value) {
  key.add(kNumbers);
  return read_number(value) && (tag = numbers.words.back(), true);
}

// As read_key() in keys.py writes it.
bool Arguments::read_call_key(PyObject* value) {
  if (is_integer(value)) {
    char digits[24];
    call_key.assign(digits, std::to_chars(digits, std::end(digits), as_integer(value)).ptr);
  } else if (PyUnicode_CheckExact(value)) {
    Py_ssize_t size;
    const char* text = PyUnicode_AsUTF8AndSize(value, &size);
    if (!text) throw nb::python_error();
    if (static_cast<size_t>(size) >= kMaxKey) return false;
    call_key.assign(1, '\'').append(text, size);
  }
  return !call_key.empty() || value == Py_None;
}

bool Arguments::read_object(PyObject* value) {
  nb::object message = pack_plain(value);
  if (!message.is_valid()) return false;
  leaves.push_back(
      {message, {}, PyBytes_AS_STRING(message.ptr()), static_cast<size_t>(PyBytes_GET_SIZE(message.ptr()))});
  return true;
}

bool Arguments::read_counts(Counts which, PyObject* value) {
  if (value == Py_None || PyUnicode_CheckExact(value)) return read_item(value);
  const bool is_array = PyArray_CheckExact(value) || (!PyList_CheckExact(value) && is_plain_tensor(value));
  const nb::object counts = is_array ? call_method(value, NAME(tolist)) : nb::borrow(value);
  if (!PyList_CheckExact(counts.ptr()) && !PyTuple_CheckExact(counts.ptr())) return false;
  const Py_ssize_t length = Py_SIZE(counts.ptr());
  key.add(kNumbers | length << 8);
  counts_[which] = {numbers.words.size(), length};
  for (Py_ssize_t i = 0; i < length; ++i) {
    if (Py_SIZE(counts.ptr()) != length || !read_number(PySequence_Fast_GET_ITEM(counts.ptr(), i))) return false;
  }
  return true;
}

bool Arguments::read_text(PyObject* value) {
  if (!PyUnicode_CheckExact(value)) return false;
  Py_ssize_t size;
  const char* text = PyUnicode_AsUTF8AndSize(value, &size);
  if (!text) throw nb::python_error();
  key.add(kText | size << 8);
  for (Py_ssize_t at = 0; at < size; at += 8) {
    uint64_t word = 0;
    for (Py_ssize_t i = at; i < std::min(size, at + 8); ++i) word = word << 8 | static_cast<uint8_t>(text[i]);
    key.add(word);
  }
  return true;
}

// Only of the dtypes that their number describes in full: not strings, dates or records, nor any with metadata.
bool Arguments::read_numpy(PyObject* value) {
  auto* array = reinterpret_cast<PyArrayObject*>(value);
  const uint64_t type = PyArray_TYPE(array), axes = PyArray_NDIM(array);
  const bool numeric = PyTypeNum_ISNUMBER(type) || PyTypeNum_ISUSERDEF(static_cast<int>(type));
  if (!numeric || !PyArray_ISNOTSWAPPED(array)) return false;
  if (PyDataType_HASFIELDS(PyArray_DESCR(array)) || PyDataType_METADATA(PyArray_DESCR(array))) return false;
  key.add(kNumpy | PyArray_ISWRITEABLE(array) << 8 | axes << 16 | type << 32);
  const size_t itemsize = PyArray_ITEMSIZE(array);
  Leaf& leaf = leaves.emplace_back(nb::borrow(value), nb::object(), PyArray_BYTES(array), itemsize, itemsize,
                                   numbers.words.size(), axes);
  for (size_t axis = 0; axis < axes; ++axis) {
    numbers.add(PyArray_DIM(array, axis));
    leaf.size *= PyArray_DIM(array, axis);
  }
  if (PyArray_IS_C_CONTIGUOUS(array)) return true;
  for (size_t axis = 0; axis < axes; ++axis)
    leaf.strided.emplace_back(PyArray_DIM(array, axis), PyArray_STRIDE(array, axis));
  return !overlaps_itself(leaf);
}

// A tensor that is not dense has no shape or no address, and asking for those raises.
bool Arguments::read_tensor(nb::handle tensor) {
  if (is_true(call_method(tensor, NAME(is_conj))) || is_true(call_method(tensor, NAME(is_neg)))) return false;
  const nb::object shape = attribute(tensor, NAME(shape)), storage = call_method(tensor, NAME(untyped_storage));
  const size_t address = as_size(call_method(tensor, NAME(data_ptr)));
  const size_t itemsize = as_size(call_method(tensor, NAME(element_size))), axes = nb::len(shape);
  Leaf leaf{nb::borrow(tensor),   storage, reinterpret_cast<char*>(address), itemsize, itemsize,
            numbers.words.size(), axes};
  for (size_t axis = 0; axis < axes; ++axis) {
    if (!read_number(PyTuple_GET_ITEM(shape.ptr(), axis))) return false;
    leaf.size *= numbers.words.back();
  }
  if (leaf.size && !is_true(call_method(tensor, NAME(is_contiguous)))) {
    const nb::object strides = call_method(tensor, NAME(stride));
    for (size_t axis = 0; axis < axes; ++axis)
      leaf.strided.emplace_back(shape_of(leaf)[axis], as_size(strides[axis]) * itemsize);
    if (overlaps_itself(leaf)) return false;
  }
  const size_t end = as_size(call_method(storage, NAME(data_ptr))) + as_size(call_method(storage, NAME(nbytes)));
  if (leaf.size && (!address || reinterpret_cast<size_t>(leaf.bounds().second) > end))
    return false;  // its storage was freed or shrunk
  key.add(kTensor | axes << 8);
  key.add(
      reinterpret_cast<uintptr_t>(attribute(tensor, NAME(dtype)).ptr()));  // torch has one object for each, for good
  leaves.push_back(std::move(leaf));
  return true;
}

bool Arguments::read_cuda_tensor(nb::handle tensor) {
  if (!is_true(attribute(tensor, NAME(is_cuda)))) return false;
  key.add(kOnDevice | as_size(attribute(attribute(tensor, NAME(device)), NAME(index))) << 8);
  return read_tensor(tensor) && leaves.back().strided.empty();
}

bool Arguments::read_on_device(nb::handle array) {
  const nb::object facts = call_method(calls_, NAME(_describe), array);
  if (!PyTuple_CheckExact(facts.ptr())) return is_true(facts) && read_cuda_tensor(array);
  const nb::object shape = facts[4];
  key.add(kCupy | as_size(facts[2]) << 8 | as_size(facts[3]) << 24 | nb::len(shape) << 48);
  leaves.push_back({nb::borrow(array), {}, reinterpret_cast<char*>(as_size(facts[0])), as_size(facts[1])});
  for (nb::handle length : shape) numbers.add(as_size(length));
  return true;
}

bool Arguments::disjoint() const {
  if (leaves.size() < 2) return true;
  if (leaves.size() == 2) {
    const auto one = leaves[0].bounds(), other = leaves[1].bounds();
    return one.first >= other.second || other.first >= one.second;
  }
  std::vector<std::pair<char*, char*>> extents;
  extents.reserve(leaves.size());
  for (const Leaf& leaf : leaves) {
    if (leaf.size) extents.push_back(leaf.bounds());
  }
  return !any_overlap(extents);
}

}  // namespace aiocoll
