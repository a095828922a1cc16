// The whole eager call on plain PyTorch tensors, which in Python would take longer than the launch.
//
// It does what the PyTorch adapter would, through PyTorch's Python objects, and declines anything unusual.
#include <nanobind/stl/string.h>
#include <nanobind/stl/tuple.h>
#include <nanobind/stl/vector.h>

#include "bind.h"
#include "huge_pages.h"

namespace surekern::binding {
namespace {

nb::object checked(PyObject* result) {
  if (!result) throw nb::python_error();
  return nb::steal(result);
}

template <class... Handles>
nb::object call(nb::handle function, Handles... arguments) {
  return checked(PyObject_CallFunctionObjArgs(function.ptr(), arguments.ptr()..., nullptr));
}

nb::object attribute(nb::handle owner, nb::handle name) {
  return checked(PyObject_GetAttr(owner.ptr(), name.ptr()));
}

bool holds(const nb::object& value) {
  const int truth = value.ptr() == Py_False ? 0 : PyObject_IsTrue(value.ptr());
  if (truth < 0) throw nb::python_error();
  return truth;
}

/// What the adapter lends once it is imported.
struct Torch {
  explicit Torch(nb::handle hooks) : hooks_(nb::borrow(hooks)) {}

 private:
  static nb::object interned(const char* name) { return checked(PyUnicode_InternFromString(name)); }
  nb::object hook(const char* name) const { return hooks_.attr(name); }
  nb::object hooks_;

 public:
  const nb::object tensor = hook("tensor"), parameter = hook("parameter");
  const nb::object is_grad_enabled = hook("is_grad_enabled"), is_autocasting = hook("is_autocasting");
  const nb::object tracers[3] = {hook("has_dispatch_modes"), hook("has_transforms"), hook("is_tracing")};
  const nb::object forward_ad = hook("forward_ad"), stream_override = hook("stream_override");
  const nb::object is_neg = hook("is_neg"), empty_like = hook("empty_like"),
                   increment_versions = hook("increment_versions");
  const nb::object complete = hook("complete"), scratch = hook("scratch");
  const nb::object requires_grad = interned("requires_grad"), level = interned("_current_level"),
                   handle = interned("handle");

  bool is_plain_tensor(nb::handle value) const {
    return value.type().is(tensor) || value.type().is(parameter);
  }
};

/// Never freed, because it would outlive the interpreter.
const Torch* torch = nullptr;

bool is_plain_value(nb::handle value) {
  PyObject* const object = value.ptr();
  return object == Py_None || PyFloat_CheckExact(object) || PyLong_CheckExact(object) ||
         PyBool_Check(object) || PyUnicode_CheckExact(object);
}

using Tuple = nb::typed<nb::tuple, nb::any, nb::ellipsis>;

class Shortcut {
 public:
  /// Positions among the inputs, or -1: the one that a result is `empty_like`, one that rules that out if it
  /// is given, and one that says whether the result is wanted. Then whether it may keep any memory order,
  /// in which case it is left out with its input.
  using Result = std::tuple<int, int, int, bool>;

  Shortcut(const std::string& kernel, std::vector<Result> results, std::vector<int> updated, int state,
           bool differentiable, bool autocasts)
      : kernel_(kernels_by_name.at(kernel)),
        results_(std::move(results)),
        updated_(std::move(updated)),
        state_(state),
        differentiable_(differentiable),
        autocasts_(autocasts) {}

  /// The results, as the adapter returns them, or None.
  nb::object run(nb::handle operation, const Tuple& inputs, const Tuple& outs) const {
    if (!torch) return nb::none();
    nb::handle arguments[kMostArguments] = {nb::handle(Py_None), torch->scratch};
    nb::handle* const values = arguments + 2;
    const size_t input_count = inputs.size(), count = input_count + results_.size();
    if (count + 2 != kernel_.arity || outs.size() != results_.size())
      throw nb::type_error("wrong number of arguments");
    for (size_t i = 0; i < count; ++i) {
      values[i] =
          i < input_count ? PyTuple_GetItem(inputs.ptr(), i) : PyTuple_GetItem(outs.ptr(), i - input_count);
      if (!torch->is_plain_tensor(values[i]) && (i == 0 || !(is_plain_value(values[i]) || int(i) == state_)))
        return nb::none();
    }
    if (is_observed(values, count) || is_traced(values, count) ||
        !attribute(torch->stream_override, torch->handle).is_none())
      return nb::none();

    nb::object results = allocate(operation, inputs, outs, values, values + input_count);
    prefer_huge_pages(results, outs);
    kernel_.run(kernel_.function, arguments);
    for (int position : updated_) PyList_Append(results.ptr(), values[position].ptr());
    mark_written(outs, values);
    return results;
  }

  template <bool (Shortcut::*kTest)(const nb::handle*, size_t) const>
  bool holds_for(const Tuple& values) const {
    std::vector<nb::handle> handles;
    for (nb::handle value : values) handles.push_back(value);
    return (this->*kTest)(handles.data(), handles.size());
  }

  /// Whether a call with these plain tensors must go through PyTorch's dispatcher.
  bool is_traced(const nb::handle* values, size_t count) const {
    for (size_t i = 0; i < count; ++i) {
      if (torch->is_plain_tensor(values[i]) && holds(call(torch->is_neg, values[i]))) return true;
    }
    for (const nb::object& is_active : torch->tracers) {
      if (holds(call(is_active))) return true;
    }
    return PyLong_AsLong(attribute(torch->forward_ad, torch->level).ptr()) >= 0;
  }

  /// Whether autograd or autocast must see it.
  bool is_observed(const nb::handle* values, size_t count) const {
    const bool records_gradients = differentiable_ && holds(call(torch->is_grad_enabled));
    for (size_t i = 0; records_gradients && i < count; ++i) {
      if (torch->is_plain_tensor(values[i]) && holds(attribute(values[i], torch->requires_grad))) return true;
    }
    return autocasts_ && holds(call(torch->is_autocasting));
  }

 private:
  /// Fills in the wanted `results` that are None, and returns them all as a list.
  nb::object allocate(nb::handle operation, nb::handle inputs, nb::handle outs, const nb::handle* values,
                      nb::handle* results) const {
    nb::object list = checked(PyList_New(results_.size()));
    for (size_t i = 0; i < results_.size(); ++i) {
      const auto [like, unless, wanted_if, keeps_order] = results_[i];
      nb::object result = nb::borrow(results[i]);
      if (result.is_none() && !(like >= 0 && keeps_order && values[like].is_none()) &&
          (wanted_if < 0 || (is_plain_value(values[wanted_if]) && holds(nb::borrow(values[wanted_if]))))) {
        const bool is_like = like >= 0 && (unless < 0 || values[unless].is_none()) &&
                             torch->is_plain_tensor(values[like]) &&
                             (keeps_order || is_row_major(values[like]));
        if (!is_like) {
          list = call(torch->complete, operation, inputs, outs);
          break;
        }
        result = call(torch->empty_like, values[like]);
      }
      PyList_SetItem(list.ptr(), i, result.release().ptr());
    }
    for (size_t i = 0; i < results_.size(); ++i) results[i] = PyList_GetItem(list.ptr(), i);
    return list;
  }

  /// Autograd must learn that a tensor which it saved has been overwritten.
  void mark_written(const Tuple& outs, const nb::handle* values) const {
    nb::object written;
    const auto add = [&](nb::handle value) {
      if (value.is_none()) return;
      if (!written) written = nb::list();
      PyList_Append(written.ptr(), value.ptr());
    };
    for (size_t i = 0; i < results_.size(); ++i) add(PyTuple_GetItem(outs.ptr(), i));
    for (int position : updated_) add(values[position]);
    if (written) call(torch->increment_versions, written);
  }

  Kernel kernel_;
  std::vector<Result> results_;
  std::vector<int> updated_;
  int state_;
  bool differentiable_, autocasts_;
};

}  // namespace

void bind_shortcut(nb::module_& module) {
  using namespace nb::literals;
  module.def("lend_torch", [](nb::handle hooks) { torch = new Torch(hooks); }, "hooks"_a);
  nb::class_<Shortcut>(module, "Shortcut")
      .def(nb::init<const std::string&, std::vector<Shortcut::Result>, std::vector<int>, int, bool, bool>(),
           "kernel"_a, "results"_a, "updated"_a, "state"_a, "differentiable"_a, "autocasts"_a)
      .def("run", &Shortcut::run)
      .def("is_traced", &Shortcut::holds_for<&Shortcut::is_traced>, "values"_a)
      .def("is_observed", &Shortcut::holds_for<&Shortcut::is_observed>, "values"_a);
}

}  // namespace surekern::binding
