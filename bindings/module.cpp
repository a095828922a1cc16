// surekern._core: private. The public functions are in the Python package.
#include <nanobind/stl/pair.h>
#include <nanobind/stl/string.h>
#include <nanobind/stl/tuple.h>
#include <nanobind/stl/vector.h>

#include <cstring>

#include "function.h"
#include "huge_pages.h"
#include "sampler.h"

namespace surekern::binding {
namespace {

/// For an array that has nothing but `__dlpack__`.
Spec describe(const char* function, const char* name, nb::handle array) {
  const Argument argument{function, name};
  constexpr intptr_t kNoOrdering = -1;
  const bool on_gpu = device_of(argument, array) != kCpu;
  const Imported imported =
      import_by_capsule(argument, array, on_gpu ? std::optional(kNoOrdering) : std::nullopt);
  return {{imported.view.shape.begin(), imported.view.shape.end()}, imported.view.dtype, on_gpu};
}

/// Between two arrays of one shape and type, without gaps.
void copy_unless_same(const char* function, nb::handle stream, nb::handle from, nb::handle to) {
  Call call(function, stream, nb::handle(Py_None));
  const AnyInput source = call.array("a state", from, false);
  const AnyOutput target = call.array("its result", to, true);
  if (source.data == target.data || source.empty()) return;
  const size_t bytes = size_t(detail::count_of(source.shape)) * detail::size_of(source.dtype);
  if (call.on_cpu()) {
    std::memcpy(target.data, source.data, bytes);
  } else {
    call.require(compiled::copy_bytes(target.data, source.data, bytes, call.cuda()));
  }
}

void bind_arguments(nb::module_& module) {
  using namespace nb::literals;
  nb::class_<Spec>(module, "Spec")
      .def(
          "__init__",
          [](Spec* self, std::vector<int64_t> shape, const std::string& dtype, bool on_gpu) {
            new (self) Spec{std::move(shape), parse_dtype(dtype), on_gpu};
          },
          "shape"_a, "dtype"_a, "on_gpu"_a)
      .def_ro("shape", &Spec::shape)
      .def_prop_ro("dtype", [](const Spec& self) { return detail::name_of(self.dtype); });
  nb::class_<Reinterpreted>(module, "Reinterpreted")
      .def(
          "__init__",
          [](Reinterpreted* self, nb::object array, const std::string& dtype) {
            new (self) Reinterpreted{std::move(array), parse_dtype(dtype)};
          },
          "array"_a, "dtype"_a);
  nb::class_<Frozen>(module, "Frozen").def(nb::init<nb::object, std::string>(), "value"_a, "complaint"_a);
  module.def("describe", describe, "function"_a, "name"_a, "array"_a.none());
  module.def("prefer_huge_pages", prefer_huge_pages, "result"_a);
  module.def("copy_unless_same", copy_unless_same, "function"_a, "stream"_a.none(), "source"_a, "target"_a);
}

void bind_functions(nb::module_& module) {
  using namespace nb::literals;
  nb::class_<Function>(module, "Function")
      .def(nb::init<const std::string&, const std::vector<std::string>&>(), "name"_a, "flags"_a)
      .def_prop_ro("fields", &Function::fields)
      .def(
          "run",
          [](const Function& self, nb::handle stream, nb::handle allocate, const Arguments& arguments) {
            return self.run(stream, allocate, self.values_in(arguments));
          },
          "stream"_a.none(), "allocate"_a.none(), "arguments"_a);
  module.def("has_function", [](const std::string& name) { return find_signature(name) != nullptr; });
  nb::class_<SamplerMemory>(module, "SamplerMemory")
      .def(nb::init<int64_t, DeviceNumber>(), "slots"_a, "device"_a)
      .def("inspect", &SamplerMemory::inspect, "slots"_a)
      .def("used_slots", &SamplerMemory::used_slots)
      .def("resume", &SamplerMemory::resume, "slots"_a, "top_p"_a, "stream"_a)
      .def("wait", &SamplerMemory::wait, "function"_a);
}

void bind_facts(nb::module_& module) {
  module.attr("version") = SUREKERN_VERSION;
  module.attr("instruction_set") = backends().instruction_set;
  module.attr("checks_gpu_values") = backends().checks_gpu_values;
  module.attr("cuda_architectures") = SUREKERN_CUDA_ARCHITECTURES;
  module.def("get_num_threads", thread_count);
  module.def("set_num_threads", set_thread_count, nb::arg("threads"));
  module.def("set_attention_kernel", set_attention_kernel, nb::arg("name"));
  module.def("act_as_smallest_gpu", compiled::act_as_smallest_gpu, nb::arg("acts"));
  module.def("visible_gpus", [] {
    std::vector<std::tuple<std::string, int, int>> gpus;
    for (const auto& gpu : compiled::visible_gpus()) gpus.emplace_back(gpu.name, gpu.major, gpu.minor);
    return gpus;
  });
}

}  // namespace
}  // namespace surekern::binding

NB_MODULE(_core, module) {
  using namespace surekern::binding;
  // Frameworks keep objects alive past the interpreter's end, and a Sampler among them is no leak of ours.
  nb::set_leak_warnings(false);
  choose_backends();
  bind_arguments(module);
  bind_facts(module);
  bind_functions(module);
  bind_shortcut(module);
}
