// The DLPack caster: from any framework's array to a view, without a copy.
#pragma once

#include <dlpack/dlpack.h>

#include <optional>
#include <string>

#include "errors.h"

namespace surekern::binding {

/// -1 is the CPU; others are CUDA devices.
using DeviceNumber = int;
inline constexpr DeviceNumber kCpu = -1;
std::string device_name(DeviceNumber device);

/// An array whose elements are of a type that its framework cannot export or hold: NumPy's bfloat16 and
/// float8 as unsigned integers, or 64-bit integers as a last axis of two int32.
struct Reinterpreted {
  nb::object array;
  DType dtype;
};

DType parse_dtype(const std::string& name);

[[noreturn]] inline void raise_too_many_axes(Argument argument, int64_t rank) {
  argument.wrong_value(" has ", rank, " axes, but at most ", kMaxRank, " are supported");
}

struct Imported {
  AnyOutput view;
  DeviceNumber device = kCpu;
  bool read_only = false;
  /// Keeps the memory alive, unless the Python object itself does.
  nb::object capsule;
};

/// DLPack's table of C functions for this object's type, if it has one: far quicker than `__dlpack__`.
const DLPackExchangeAPI* exchange_table(nb::handle array);

/// Into an absent `view`. Orders nothing: the array is ready on its framework's current stream.
DeviceNumber import_by_table(Argument argument, nb::handle array, const DLPackExchangeAPI& table,
                             detail::Array& view);
/// An array's descriptor, unchecked, if it has a table that exports it.
std::optional<DLTensor> peek(nb::handle array);
/// Whether it has no gaps, and its last axis innermost.
bool is_row_major(const DLTensor& tensor);
void* current_stream(const DLPackExchangeAPI& table, DeviceNumber device);

DeviceNumber device_of(Argument argument, nb::handle array);

/// Through `__dlpack__`, which makes `stream` wait for the array. `stream` is in the protocol's numbering.
Imported import_by_capsule(Argument argument, nb::handle array, std::optional<intptr_t> stream);

void reinterpret(Argument argument, detail::Array& view, DType dtype);

}  // namespace surekern::binding
