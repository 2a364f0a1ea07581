// Calls from the binding into Python, and waits without it.
#pragma once

#include <nanobind/nanobind.h>
#include <unistd.h>

namespace aiocoll {

// The name, interned once. It is never freed.
#define NAME(name)                                                       \
  ([] {                                                                  \
    static PyObject* const interned = PyUnicode_InternFromString(#name); \
    return interned;                                                     \
  }())

// For a function of Python's that may wait for the GIL. An exiting interpreter ends a daemon thread that does so, by an
// unwinding that would run the binding's destructors without it. So the thread stays here until the process is gone.
auto into_python(auto function, auto... arguments) {
  try {
    return function(arguments...);
  } catch (...) {
    while (true) pause();
  }
}

auto without_gil(auto wait) {
  PyThreadState* state = PyEval_SaveThread();
  auto result = wait();
  into_python(PyEval_RestoreThread, state);
  return result;
}

// As into_python(), for one that gives a new reference, or raises.
nanobind::object result_of(auto function, auto... arguments) {
  PyObject* result = into_python(function, arguments...);
  if (!result) throw nanobind::python_error();
  return nanobind::steal(result);
}

// For a slot of Python's. Says whether `action` succeeded; if not, Python has the error that any binding would give.
bool as_python_error(auto action) {
  try {
    return action(), true;
  } catch (nanobind::python_error& error) {
    error.restore();
  } catch (const std::exception&) {
    PyObject_CallNoArgs(
        nanobind::cpp_function([thrown = std::current_exception()] { std::rethrow_exception(thrown); }).ptr());
  }
  return false;
}

inline void check_signals() {
  if (into_python(PyErr_CheckSignals) < 0) throw nanobind::python_error();
}

nanobind::object call_method(nanobind::handle self, PyObject* name, const auto&... arguments) {
  PyObject* const values[] = {self.ptr(), arguments.ptr()...};
  return result_of(PyObject_VectorcallMethod, name, +values, std::size(values), nullptr);
}

inline nanobind::object attribute(nanobind::handle object, PyObject* name) {
  return result_of(PyObject_GetAttr, object.ptr(), name);
}

}  // namespace aiocoll
