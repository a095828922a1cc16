// Huge pages for large results on the CPU.
#pragma once

#include "caster.h"

namespace surekern::binding {

/// For a result that was just allocated. The first touch of small pages takes several times as long as a
/// norm. NumPy asks for huge ones itself; PyTorch does not.
void prefer_huge_pages(nanobind::handle result);
/// Whether a new array like this one is such a result.
bool wants_huge_pages(const DLTensor& tensor);

}  // namespace surekern::binding
