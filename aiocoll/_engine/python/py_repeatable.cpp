// Stands in a class in place of a method, so that a call reaches py_shortcuts.cpp before any Python runs. It passes for
// its function in every attribute, `__class__` too, so that help, mocks and torch.compile treat it as one.
#include <Python.h>
#include <structmember.h>

#include "python/binding.h"
#include "python/calling.h"

namespace nb = nanobind;

namespace aiocoll {
namespace {

struct Repeatable {
  PyObject ob_base;
  vectorcallfunc vectorcall;
  PyObject *function, *weak_references;

  static PyObject* make(PyTypeObject* type, PyObject* arguments, PyObject*) {
    PyObject* function;
    if (!PyArg_ParseTuple(arguments, "O", &function)) return nullptr;
    auto* self = reinterpret_cast<Repeatable*>(type->tp_alloc(type, 0));
    if (!self) return nullptr;
    self->vectorcall = call;
    self->function = Py_NewRef(function);
    return &self->ob_base;
  }

  static PyObject* bind(PyObject* self, PyObject* object, PyObject*) {
    return object ? PyMethod_New(self, object) : Py_NewRef(self);
  }

  static PyObject* get(PyObject* self, PyObject* name) {
    if (!PyUnicode_CompareWithASCIIString(name, "__reduce_ex__")) return PyObject_GenericGetAttr(self, name);
    return PyObject_GetAttr(reinterpret_cast<Repeatable*>(self)->function, name);
  }

  static int set(PyObject* self, PyObject* name, PyObject* value) {
    return PyObject_SetAttr(reinterpret_cast<Repeatable*>(self)->function, name, value);
  }

  static PyObject* call(PyObject* self, PyObject* const* values, size_t count, PyObject* names) {
    PyObject* function = reinterpret_cast<Repeatable*>(self)->function;
    const Invocation call{self, values, static_cast<size_t>(PyVectorcall_NARGS(count)), names};
    if (!call.positional) return PyObject_Vectorcall(function, values, count, names);
    try {
      return call_with_shortcuts(call, function).release().ptr();
    } catch (nb::python_error& error) {
      error.restore();
    } catch (const std::exception&) {  // so that it becomes what it would from any other function of the engine
      PyObject_CallNoArgs(
          nb::cpp_function([thrown = std::current_exception()] { std::rethrow_exception(thrown); }).ptr());
    }
    return nullptr;
  }

  static void free(PyObject* self) {
    PyTypeObject* type = Py_TYPE(self);
    PyObject_ClearWeakRefs(self);
    Py_XDECREF(reinterpret_cast<Repeatable*>(self)->function);
    type->tp_free(self);
    Py_DECREF(type);
  }
};

template <class Pointer>
PyType_Slot slot(int number, Pointer pointer) {
  return {number, reinterpret_cast<void*>(pointer)};
}

}  // namespace

void bind_repeatable(nb::module_& module) {
  static PyMemberDef members[] = {{"__vectorcalloffset__", T_PYSSIZET, offsetof(Repeatable, vectorcall), READONLY},
                                  {"__weaklistoffset__", T_PYSSIZET, offsetof(Repeatable, weak_references), READONLY},
                                  {}};
  // It is copied and pickled by its name, as a function is.
  static PyMethodDef methods[] = {
      {"__reduce_ex__", [](PyObject* self, PyObject*) { return Repeatable::get(self, NAME(__qualname__)); }, METH_O},
      {}};
  // pydoc goes round tp_getattro for this one.
  static PyGetSetDef properties[] = {
      {"__doc__", [](PyObject* self, void*) { return Repeatable::get(self, NAME(__doc__)); }}, {}};
  PyType_Slot slots[] = {slot(Py_tp_getset, properties),
                         slot(Py_tp_new, Repeatable::make),
                         slot(Py_tp_descr_get, Repeatable::bind),
                         slot(Py_tp_call, PyVectorcall_Call),
                         slot(Py_tp_dealloc, Repeatable::free),
                         slot(Py_tp_members, members),
                         slot(Py_tp_methods, methods),
                         slot(Py_tp_getattro, Repeatable::get),
                         slot(Py_tp_setattro, Repeatable::set),
                         {}};
  PyType_Spec spec{
      "aiocoll._engine.native.Repeatable", sizeof(Repeatable), 0,
      Py_TPFLAGS_DEFAULT | Py_TPFLAGS_IMMUTABLETYPE | Py_TPFLAGS_HAVE_VECTORCALL | Py_TPFLAGS_METHOD_DESCRIPTOR, slots};
  module.attr("Repeatable") = result_of(PyType_FromSpec, &spec);
}

}  // namespace aiocoll
