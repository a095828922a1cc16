// Huge pages for large results on the CPU.
#pragma once

#include <nanobind/nanobind.h>

namespace surekern::binding {

/// For a result that was just allocated. The first touch of small pages takes several times as long as a
/// norm. NumPy asks for huge ones itself; PyTorch does not.
void prefer_huge_pages(nanobind::handle result);

}  // namespace surekern::binding
