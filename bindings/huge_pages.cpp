#include "huge_pages.h"

#include <sys/mman.h>
#include <unistd.h>

namespace surekern::binding {
namespace {

/// glibc reuses the memory of smaller arrays, and maps larger ones anew each time.
constexpr size_t kLeastBytes = 32 << 20;

/// A new array has no gaps.
size_t bytes_of(const DLTensor& tensor) {
  size_t bytes = tensor.dtype.bits / 8;
  for (int axis = 0; axis < tensor.ndim; ++axis) bytes *= size_t(tensor.shape[axis]);
  return bytes;
}

}  // namespace

bool wants_huge_pages(const DLTensor& tensor) {
  return tensor.device.device_type == kDLCPU && bytes_of(tensor) >= kLeastBytes;
}

void prefer_huge_pages(nb::handle result) {
  const std::optional<DLTensor> tensor = peek(result);
  if (!tensor || !wants_huge_pages(*tensor)) return;
  const uintptr_t page = uintptr_t(sysconf(_SC_PAGESIZE)),
                  start = uintptr_t(tensor->data) + tensor->byte_offset;
  const uintptr_t first = detail::round_up(start, page), end = (start + bytes_of(*tensor)) / page * page;
  // A system without huge pages refuses, which costs only time.
  (void)madvise(reinterpret_cast<void*>(first), end - first, MADV_HUGEPAGE);
}

}  // namespace surekern::binding
