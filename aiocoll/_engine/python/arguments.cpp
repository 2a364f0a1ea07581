#include "python/arguments.h"

#define NPY_NO_DEPRECATED_API NPY_2_0_API_VERSION
#define NPY_TARGET_VERSION NPY_2_0_API_VERSION
#include <numpy/arrayobject.h>

#include <algorithm>

#include "base/memory.h"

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

}  // namespace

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
    add(kSequence | length << 8);
    for (Py_ssize_t i = 0; i < length; ++i) {
      if (Py_SIZE(value) != length || !read_item(nb::borrow(PySequence_Fast_GET_ITEM(value, i)).ptr())) return false;
    }
    return true;
  }
  if (!PyDict_CheckExact(value) && !PyODict_CheckExact(value)) return read_item(value);
  add(kMapping | PyDict_GET_SIZE(value) << 8);
  PyObject *name, *item;
  for (Py_ssize_t at = 0; PyDict_Next(value, &at, &name, &item);) {
    const nb::object held = nb::borrow(item);
    if (!(PyLong_CheckExact(name) ? read_integer(name) : read_text(name)) || !read_item(item)) return false;
  }
  return true;
}

bool Arguments::read_item(PyObject* value) {
  if (PyArray_CheckExact(value)) return read_numpy(value);
  if (value == Py_None) return add(kNone), true;
  if (PyUnicode_CheckExact(value)) return read_text(value);
  if (PyLong_CheckExact(value) || PyObject_TypeCheck(value, &PyIntegerArrType_Type)) return read_integer(value);
  return read_array(value);
}

bool Arguments::read_array(PyObject* value) {
  if (PyArray_CheckExact(value)) return read_numpy(value);
  return is_plain_tensor(value) && is_true(attribute(value, NAME(is_cpu))) ? read_tensor(value) : read_on_device(value);
}

bool Arguments::read_integer(PyObject* value) {
  const long long number = PyLong_AsLongLong(value);
  if (number == -1 && PyErr_Occurred()) throw nb::python_error();
  add(kInteger);
  add(number);
  return true;
}

bool Arguments::read_text(PyObject* value) {
  if (!PyUnicode_CheckExact(value)) return false;
  Py_ssize_t size;
  const char* text = PyUnicode_AsUTF8AndSize(value, &size);
  if (!text) throw nb::python_error();
  add(kText | size << 8);
  for (Py_ssize_t at = 0; at < size; at += 8) {
    uint64_t word = 0;
    for (Py_ssize_t i = at; i < std::min(size, at + 8); ++i) word = word << 8 | static_cast<uint8_t>(text[i]);
    add(word);
  }
  return true;
}

// Only of the dtypes that their number describes in full: not strings, dates or records, nor any with metadata.
bool Arguments::read_numpy(PyObject* value) {
  auto* array = reinterpret_cast<PyArrayObject*>(value);
  const uint64_t type = PyArray_TYPE(array), axes = PyArray_NDIM(array);
  const bool numeric = PyTypeNum_ISNUMBER(type) || PyTypeNum_ISUSERDEF(static_cast<int>(type));
  if (!numeric || !PyArray_ISNOTSWAPPED(array) || !PyArray_IS_C_CONTIGUOUS(array)) return false;
  if (PyDataType_HASFIELDS(PyArray_DESCR(array)) || PyDataType_METADATA(PyArray_DESCR(array))) return false;
  add(kNumpy | PyArray_ISWRITEABLE(array) << 8 | axes << 16 | type << 32);
  size_t size = PyArray_ITEMSIZE(array);
  for (size_t axis = 0; axis < axes; ++axis) {
    add(PyArray_DIM(array, axis));
    size *= PyArray_DIM(array, axis);
  }
  leaves.push_back({nb::borrow(value), {}, PyArray_BYTES(array), size});
  return true;
}

// A tensor that is not dense has no shape or no address, and asking for those raises.
bool Arguments::read_tensor(nb::handle tensor) {
  if (!is_true(call_method(tensor, NAME(is_contiguous)))) return false;
  if (is_true(call_method(tensor, NAME(is_conj))) || is_true(call_method(tensor, NAME(is_neg)))) return false;
  const nb::object shape = attribute(tensor, NAME(shape)), storage = call_method(tensor, NAME(untyped_storage));
  const size_t address = as_size(call_method(tensor, NAME(data_ptr))), size = as_size(attribute(tensor, NAME(nbytes)));
  const size_t end = as_size(call_method(storage, NAME(data_ptr))) + as_size(call_method(storage, NAME(nbytes)));
  if (size && (!address || address + size > end)) return false;  // its storage was freed or shrunk
  add(kTensor);
  add(reinterpret_cast<uintptr_t>(attribute(tensor, NAME(dtype)).ptr()));  // torch has one object for each, for good
  leaves.push_back({nb::borrow(tensor), storage, reinterpret_cast<char*>(address), size});
  return read(shape.ptr());
}

bool Arguments::read_on_device(nb::handle array) {
  const nb::object facts = call_method(calls_, NAME(_describe), array);
  if (facts.is_none()) return false;
  add(kOnDevice);
  leaves.push_back({nb::borrow(array), {}, reinterpret_cast<char*>(as_size(facts[1])), as_size(facts[2])});
  return read_text(facts[0].ptr());
}

bool Arguments::disjoint() const {
  if (leaves.size() < 2) return true;
  const auto overlap = [](auto& a, auto& b) { return a.data < b.data + b.size && b.data < a.data + a.size; };
  if (leaves.size() == 2) return !overlap(leaves[0], leaves[1]);
  std::vector<std::pair<char*, char*>> extents;
  extents.reserve(leaves.size());
  for (const Leaf& leaf : leaves) {
    if (leaf.size) extents.emplace_back(leaf.data, leaf.data + leaf.size);
  }
  return !any_overlap(extents);
}

}  // namespace aiocoll
