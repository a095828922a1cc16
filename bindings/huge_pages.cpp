#include "huge_pages.h"

#include <sys/mman.h>
#include <unistd.h>

#include "caster.h"

namespace surekern::binding {
namespace {

/// glibc reuses the memory of smaller arrays, and maps larger ones anew each time.
constexpr size_t kLeastBytes = 32 << 20;

/// A new array has no gaps.
void advise(const DLTensor& tensor) {
  size_t bytes = tensor.dtype.bits / 8;
  for (int axis = 0; axis < tensor.ndim; ++axis) bytes *= size_t(tensor.shape[axis]);
  if (bytes < kLeastBytes) return;
  const uintptr_t page = uintptr_t(sysconf(_SC_PAGESIZE)),
                  start = uintptr_t(tensor.data) + tensor.byte_offset;
  const uintptr_t first = detail::round_up(start, page), end = (start + bytes) / page * page;
  // A system without huge pages refuses, which costs only time.
  (void)madvise(reinterpret_cast<void*>(first), end - first, MADV_HUGEPAGE);
}

}  // namespace

void prefer_huge_pages(nb::handle result) {
  const std::optional<DLTensor> tensor = peek(result);
  if (tensor && tensor->device.device_type == kDLCPU) advise(*tensor);
}

}  // namespace surekern::binding
