#include "python/py_objects.h"

#include <algorithm>

#include "python/binding.h"

namespace nb = nanobind;

namespace aiocoll {
namespace {

// For an object past these the time to pack it no longer matters much, and packing.py has the limits that do.
constexpr size_t kMostContainers = 64;
constexpr Py_ssize_t kMostBytes = 1 << 20, kBytesOfAValue = 9;

// It runs no Python, so nothing changes meanwhile.
class Walk {
 public:
  bool is_plain(PyObject* value) {
    if ((bytes_ += kBytesOfAValue) > kMostBytes) return false;
    if (PyFloat_CheckExact(value) || PyBool_Check(value) || value == Py_None) return true;
    if (PyUnicode_CheckExact(value)) return (bytes_ += PyUnicode_GET_LENGTH(value)) <= kMostBytes;
    if (PyBytes_CheckExact(value)) return (bytes_ += PyBytes_GET_SIZE(value)) <= kMostBytes;
    if (int overflow; PyLong_CheckExact(value)) return PyLong_AsLongLongAndOverflow(value, &overflow), !overflow;
    if (PyList_CheckExact(value)) return has_plain_items(value);
    if (!PyDict_CheckExact(value) || !is_new(value)) return false;
    PyObject *key, *item;
    for (Py_ssize_t at = 0; PyDict_Next(value, &at, &key, &item);) {
      if (!is_plain(key) || !is_plain(item)) return false;
    }
    return true;
  }

  bool has_plain_items(PyObject* sequence) {
    return is_new(sequence) && std::ranges::all_of(std::span(PySequence_Fast_ITEMS(sequence), Py_SIZE(sequence)),
                                                   [&](PyObject* item) { return is_plain(item); });
  }

 private:
  // One that appears twice must come back as one.
  bool is_new(PyObject* container) {
    if (count_ == kMostContainers || std::count(seen_, seen_ + count_, container)) return false;
    seen_[count_++] = container;
    return true;
  }

  PyObject* seen_[kMostContainers];
  size_t count_ = 0;
  Py_ssize_t bytes_ = 0;
};

// Never freed: by the time static objects are destroyed, Python has gone.
PyObject *encoder, *scanner, *decoder;

nb::object call_or_null(PyObject* function, nb::handle argument) {
  PyObject* result = into_python(PyObject_CallOneArg, function, argument.ptr());
  if (!result) PyErr_ExceptionMatches(PyExc_Exception) ? PyErr_Clear() : throw nb::python_error();
  return nb::steal(result);
}

PyObject* kept(nb::object function) { return function.release().ptr(); }

}  // namespace

nb::object pack_plain(nb::handle value) {
  const bool is_tuple = PyTuple_CheckExact(value.ptr());
  if (Walk walk; !(is_tuple ? walk.has_plain_items(value.ptr()) : walk.is_plain(value.ptr()))) return {};
  return call_or_null(encoder,
                      is_tuple ? nb::make_tuple(value, nb::none()) : nb::make_tuple(value));  // as for a lone surrogate
}

nb::object unpack_plain(std::string_view message) {
  const bool is_tuple = message.starts_with('\x92');
  if (!is_tuple && !message.starts_with('\x91')) return {};
  const nb::bytes bytes(message.data(), message.size());
  // The decoder makes a list at its declared length, so first see that the message holds it all.
  const nb::object found = call_or_null(scanner, bytes).is_valid() ? call_or_null(decoder, bytes) : nb::object();
  if (!found.is_valid()) return {};
  PyObject* value = PyList_GET_ITEM(found.ptr(), 0);
  return !is_tuple ? nb::borrow(value) : PyList_CheckExact(value) ? result_of(PyList_AsTuple, value) : nb::object();
}

void bind_objects(nb::module_& module) {
  const nb::module_ msgspec = nb::module_::import_("msgspec"), msgpack = nb::module_::import_("msgspec.msgpack");
  encoder = kept(msgpack.attr("Encoder")().attr("encode"));
  scanner = kept(msgpack.attr("Decoder")(msgspec.attr("Raw")).attr("decode"));
  decoder = kept(msgpack.attr("Decoder")().attr("decode"));
  module.def(
      "pack_plain",
      [](nb::handle value) {
        const nb::object message = pack_plain(value);
        return message.is_valid() ? message : nb::none();
      },
      nb::arg().none());
  module.def("unpack_plain", [](const nb::bytes& message) {
    const nb::object value = unpack_plain({message.c_str(), message.size()});
    return value.is_valid() ? value : throw std::invalid_argument("the object received is malformed");
  });
}

}  // namespace aiocoll
