// The whole eager call on plain PyTorch tensors, which in Python would take longer than the launch.
//
// It does what the PyTorch adapter would, through PyTorch's Python objects, and declines anything unusual.
#include <nanobind/stl/optional.h>
#include <nanobind/stl/string.h>
#include <nanobind/stl/vector.h>

#include "function.h"
#include "huge_pages.h"

namespace surekern::binding {
namespace {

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
  nb::object hook(const char* name) const { return hooks_.attr(name); }
  nb::object hooks_;

 public:
  const nb::object tensor = hook("tensor"), parameter = hook("parameter");
  const nb::object is_grad_enabled = hook("is_grad_enabled"), is_autocasting = hook("is_autocasting");
  const nb::object tracers[3] = {hook("has_dispatch_modes"), hook("has_transforms"), hook("is_tracing")};
  const nb::object forward_ad = hook("forward_ad"), stream_override = hook("stream_override");
  const nb::object is_neg = hook("is_neg"), empty_like = hook("empty_like"),
                   increment_versions = hook("increment_versions");
  const nb::object allocate_missing = hook("allocate_missing"), scratch = hook("scratch");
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

/// A key of the arguments, or null.
using Name = nb::object;

/// What the shortcut knows of an `Output`.
struct Result {
  Name name;
  /// The input that it is `empty_like`, `unless` another is given. Otherwise the adapter allocates it.
  Name like, unless;
  Name wanted_if;
  /// It keeps any memory order of `like`, and is left out with it.
  bool keeps_memory_order;
};

/// Those of a call, which only they need be asked about.
class Tensors {
 public:
  Tensors(const nb::dict& arguments, nb::handle state) {
    PyObject *name, *value;
    for (Py_ssize_t place = 0;
         count_ < detail::kMostFields && PyDict_Next(arguments.ptr(), &place, &name, &value);) {
      if (torch->is_plain_tensor(value)) {
        tensors_[count_++] = value;
      } else if (!is_plain_value(value) && !state.is(name)) {
        is_beside_others = true;
      }
    }
  }

  /// Whether the call must go through PyTorch's dispatcher.
  bool are_traced() const {
    for (int i = 0; i < count_; ++i) {
      if (holds(call(torch->is_neg, tensors_[i]))) return true;
    }
    for (const nb::object& is_active : torch->tracers) {
      if (holds(call(is_active))) return true;
    }
    return PyLong_AsLong(attribute(torch->forward_ad, torch->level).ptr()) >= 0;
  }

  bool need_gradient() const {
    if (!holds(call(torch->is_grad_enabled))) return false;
    for (int i = 0; i < count_; ++i) {
      if (holds(attribute(tensors_[i], torch->requires_grad))) return true;
    }
    return false;
  }

  /// Lists, subclasses and other frameworks' arrays.
  bool is_beside_others = false;

 private:
  nb::handle tensors_[detail::kMostFields];
  int count_ = 0;
};

class Shortcut {
 public:
  Shortcut(const Function& function, std::vector<Result> results, bool differentiable, bool autocasts)
      : function_(function),
        first_(interned(function.fields()[0].first)),
        results_(std::move(results)),
        differentiable_(differentiable),
        autocasts_(autocasts) {
    for (const auto& [name, kind] : function.fields()) {
      if (kind == "UPDATED_ARRAY" || kind == "OUTPUT") written_.push_back(interned(name));
      if (kind == "STATE") state_ = interned(name);
    }
  }

  /// Puts the new results into `arguments`. False if it declines, and has done nothing.
  bool run(nb::handle operation, const nb::dict& arguments) const {
    if (!torch || !torch->is_plain_tensor(at(arguments, first_))) return false;
    const Tensors tensors(arguments, state_);
    if (tensors.is_beside_others || is_observed(tensors) || tensors.are_traced() ||
        !attribute(torch->stream_override, torch->handle).is_none())
      return false;
    const nb::object overwritten = given_to_write(arguments);
    allocate(operation, arguments);
    function_(nb::handle(Py_None), torch->scratch, arguments);
    // Autograd must learn that a tensor which it saved has been overwritten.
    if (overwritten) call(torch->increment_versions, overwritten);
    return true;
  }

  /// Whether autograd or autocast must see the call.
  bool is_observed(const Tensors& tensors) const {
    return (differentiable_ && tensors.need_gradient()) || (autocasts_ && holds(call(torch->is_autocasting)));
  }

 private:
  /// None if it is missing, which the function goes on to refuse.
  static nb::handle at(const nb::dict& arguments, const Name& name) {
    PyObject* const value = name ? PyDict_GetItemWithError(arguments.ptr(), name.ptr()) : nullptr;
    return value ? value : Py_None;
  }

  nb::object given_to_write(const nb::dict& arguments) const {
    nb::object list;
    for (const Name& name : written_) {
      const nb::handle value = at(arguments, name);
      if (value.is_none()) continue;
      if (!list) list = nb::list();
      PyList_Append(list.ptr(), value.ptr());
    }
    return list;
  }

  void allocate(nb::handle operation, const nb::dict& arguments) const {
    const auto add = [&](nb::handle name, nb::handle result) {
      prefer_huge_pages(result);
      PyDict_SetItem(arguments.ptr(), name.ptr(), result.ptr());
    };
    for (const Result& result : results_) {
      const nb::handle model = at(arguments, result.like), flag = at(arguments, result.wanted_if);
      if (!at(arguments, result.name).is_none() ||
          (result.like && result.keeps_memory_order && model.is_none()) ||
          (result.wanted_if && !(is_plain_value(flag) && holds(nb::borrow(flag)))))
        continue;
      if (!torch->is_plain_tensor(model) || !at(arguments, result.unless).is_none() ||
          !(result.keeps_memory_order || is_row_major(model))) {
        const auto missing = nb::borrow<nb::dict>(call(torch->allocate_missing, operation, arguments));
        for (const auto& [name, tensor] : missing) add(name, tensor);
        return;
      }
      add(result.name, call(torch->empty_like, model));
    }
  }

  Function function_;
  Name first_, state_;
  std::vector<Name> written_;
  std::vector<Result> results_;
  bool differentiable_, autocasts_;
};

}  // namespace

void bind_shortcut(nb::module_& module) {
  using namespace nb::literals;
  using Text = const std::optional<std::string>&;
  module.def("lend_torch", [](nb::handle hooks) { torch = new Torch(hooks); }, "hooks"_a);
  module.def("are_traced", [](const nb::dict& arguments) { return Tensors(arguments, {}).are_traced(); });
  nb::class_<Result>(module, "Result")
      .def(
          "__init__",
          [](Result* self, Text name, Text like, Text unless, Text wanted_if, bool keeps_memory_order) {
            const auto key = [](Text text) { return text ? interned(*text) : Name(); };
            new (self) Result{key(name), key(like), key(unless), key(wanted_if), keeps_memory_order};
          },
          "name"_a, "like"_a.none(), "unless"_a.none(), "wanted_if"_a.none(), "keeps_memory_order"_a);
  nb::class_<Shortcut>(module, "Shortcut")
      .def(nb::init<const Function&, std::vector<Result>, bool, bool>(), "function"_a, "results"_a,
           "differentiable"_a, "autocasts"_a)
      .def("run", &Shortcut::run)
      .def("is_observed",
           [](const Shortcut& self, const nb::dict& arguments) { return self.is_observed({arguments, {}}); });
}

}  // namespace surekern::binding
