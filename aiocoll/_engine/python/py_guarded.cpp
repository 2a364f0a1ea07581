// Stands in place of a function that starts calls, so that they are made under a CallGuard, which no Python frame could
// be trusted to hold. It passes for its function in every attribute, `__class__` too, so that help, mocks and
// torch.compile treat it as one.
#include <Python.h>
#include <structmember.h>

#include "python/py_completion.h"

namespace nb = nanobind;

namespace aiocoll {
namespace {

struct Guarded {
  PyObject ob_base;
  vectorcallfunc vectorcall;
  PyObject *function, *weak_references;
  int repeatable;
  size_t tag_at, obj_at;

  static PyObject* make(PyTypeObject* type, PyObject* arguments, PyObject* named) {
    PyObject* function;
    int repeatable = false;
    Py_ssize_t tag_at = 0, obj_at = 0;
    const char* names[] = {"", "repeatable", "tag_at", "obj_at", nullptr};
    if (!PyArg_ParseTupleAndKeywords(arguments, named, "O|$pnn", const_cast<char**>(names), &function, &repeatable,
                                     &tag_at, &obj_at))
      return nullptr;
    auto* self = reinterpret_cast<Guarded*>(type->tp_alloc(type, 0));
    if (!self) return nullptr;
    self->vectorcall = call;
    self->function = Py_NewRef(function);
    self->repeatable = repeatable;
    self->tag_at = tag_at;
    self->obj_at = obj_at;
    return &self->ob_base;
  }

  static PyObject* bind(PyObject* self, PyObject* object, PyObject*) {
    return object ? PyMethod_New(self, object) : Py_NewRef(self);
  }

  static PyObject* get(PyObject* self, PyObject* name) {
    if (!PyUnicode_CompareWithASCIIString(name, "__reduce_ex__")) return PyObject_GenericGetAttr(self, name);
    return PyObject_GetAttr(reinterpret_cast<Guarded*>(self)->function, name);
  }

  static int set(PyObject* self, PyObject* name, PyObject* value) {
    return PyObject_SetAttr(reinterpret_cast<Guarded*>(self)->function, name, value);
  }

  nb::object run(const Invocation& call) const {
    CallGuard guard;
    std::exception_ptr raised;
    try {
      nb::object result = repeatable && call.positional
                              ? call_with_shortcuts(call, function)
                              : result_of(PyObject_Vectorcall, function, call.values, call.positional, call.names);
      // A signal that is pending would raise in the caller, before that has the result.
      if (guard.owns_any()) check_signals();
      return result;
    } catch (const std::exception&) {
      raised = std::current_exception();
    }
    guard.fail();  // not within the handler, where an exiting interpreter's end of this thread would abort the process
    std::rethrow_exception(raised);
  }

  static PyObject* call(PyObject* self, PyObject* const* values, size_t count, PyObject* names) {
    const Guarded& guarded = *reinterpret_cast<Guarded*>(self);
    const Invocation call{self,  values,         static_cast<size_t>(PyVectorcall_NARGS(count)),
                          names, guarded.tag_at, guarded.obj_at};
    PyObject* result = nullptr;
    as_python_error([&] { result = guarded.run(call).release().ptr(); });
    return result;
  }

  static void free(PyObject* self) {
    PyTypeObject* type = Py_TYPE(self);
    PyObject_ClearWeakRefs(self);
    Py_XDECREF(reinterpret_cast<Guarded*>(self)->function);
    type->tp_free(self);
    Py_DECREF(type);
  }
};

template <class Pointer>
PyType_Slot slot(int number, Pointer pointer) {
  return {number, reinterpret_cast<void*>(pointer)};
}

}  // namespace

void bind_guarded(nb::module_& module) {
  static PyMemberDef members[] = {{"__vectorcalloffset__", T_PYSSIZET, offsetof(Guarded, vectorcall), READONLY},
                                  {"__weaklistoffset__", T_PYSSIZET, offsetof(Guarded, weak_references), READONLY},
                                  {}};
  // It is copied and pickled by its name, as a function is.
  static PyMethodDef methods[] = {
      {"__reduce_ex__", [](PyObject* self, PyObject*) { return Guarded::get(self, NAME(__qualname__)); }, METH_O}, {}};
  // pydoc goes round tp_getattro for this one.
  static PyGetSetDef properties[] = {
      {"__doc__", [](PyObject* self, void*) { return Guarded::get(self, NAME(__doc__)); }}, {}};
  PyType_Slot slots[] = {slot(Py_tp_getset, properties),       slot(Py_tp_new, Guarded::make),
                         slot(Py_tp_descr_get, Guarded::bind), slot(Py_tp_call, PyVectorcall_Call),
                         slot(Py_tp_dealloc, Guarded::free),   slot(Py_tp_members, members),
                         slot(Py_tp_methods, methods),         slot(Py_tp_getattro, Guarded::get),
                         slot(Py_tp_setattro, Guarded::set),   {}};
  PyType_Spec spec{
      "aiocoll._engine.native.Guarded", sizeof(Guarded), 0,
      Py_TPFLAGS_DEFAULT | Py_TPFLAGS_IMMUTABLETYPE | Py_TPFLAGS_HAVE_VECTORCALL | Py_TPFLAGS_METHOD_DESCRIPTOR, slots};
  module.attr("Guarded") = result_of(PyType_FromSpec, &spec);
}

}  // namespace aiocoll
