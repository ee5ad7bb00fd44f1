// Stands in for src/cuda/ptx/runtime.cu.

#include "cuda/ptx/runtime.h"

#include <algorithm>
#include <cstdlib>
#include <utility>

#include "core/views.h"
#include "hopper_units.h"
#include "simt.h"

namespace treadle::cuda {
namespace {

Row element(const BlasMatrix& matrix, int64_t batch, int64_t row, int64_t column) {
  if (matrix.is_transposed) std::swap(row, column);
  return Row{static_cast<std::byte*>(matrix.data), matrix.dtype, size_of(matrix.dtype)}.offset_by(
      batch * matrix.batch_stride + column * matrix.leading + row);
}

CudaAllocator scratch_allocator{[](int64_t byte_count, int /*device_index*/, void* /*stream*/) {
                                  void* memory = ::operator new(byte_count);
                                  return CudaAllocator::Allocation{memory, memory};
                                },
                                [](void* memory, void* /*stream*/) { ::operator delete(memory); }};

}  // namespace

StreamScope::StreamScope(int /*device*/, void* /*stream*/) {}

// Few multiprocessors, so that small tests run both with and without split-KV. Unless TREADLE_EMULATE_HOPPER
// is set, the least shared memory of any GPU.
DeviceLimits get_device_limits() {
  static const bool is_hopper = std::getenv("TREADLE_EMULATE_HOPPER") != nullptr;
  return {4, (is_hopper ? 227 : 99) << 10, is_hopper, is_hopper ? 8 : 1};
}

std::optional<TmaDescriptor> make_tma_descriptor(const TokenView& view, int heads, int tokens) {
  if (std::max(heads, tokens) > 256) return std::nullopt;
  for (int axis = 0; axis < 4; ++axis) {
    if (view.shape[axis] > 1 && view.strides[axis] <= 0) return std::nullopt;
  }
  TmaDescriptor descriptor{};
  write(descriptor.opaque.data(), emulator::TensorMap{view, heads, tokens});
  return descriptor;
}

CudaAllocator set_allocator(const CudaAllocator& allocator) {
  return std::exchange(scratch_allocator, allocator);
}

CudaAllocator::Allocation allocate_bytes(int64_t bytes) {
  const CudaAllocator::Allocation allocation = scratch_allocator.allocate(bytes, 0, nullptr);
  std::fill_n(static_cast<std::byte*>(allocation.data), bytes, emulator::kPoison);
  return allocation;
}
void FreeBuffer::operator()(void* /*memory*/) const { scratch_allocator.release(handle, nullptr); }
void clear_bytes(void* memory, int64_t bytes) { std::memset(memory, 0, bytes); }

void run_blas_gemm(const BlasGemm& gemm) {
  const auto& [a, b, c, rows, columns, k, count, alpha, beta] = gemm;
  if (a.leading < (a.is_transposed ? k : rows) || b.leading < (b.is_transposed ? columns : k) ||
      c.leading < rows || c.is_transposed) {
    emulator::fail("cuBLAS would reject a leading dimension");
  }
  for (int64_t index = 0; index < count * rows * columns; ++index) {
    const int64_t batch = index / rows / columns;
    const int64_t row = index % rows;
    const int64_t column = index / rows % columns;
    double sum = 0;
    for (int64_t i = 0; i < k; ++i)
      sum += double{element(a, batch, row, i).get(0)} * element(b, batch, i, column).get(0);
    const Row result = element(c, batch, row, column);
    result.set(0, static_cast<float>(alpha * sum + (beta == 0 ? 0 : beta * result.get(0))));
  }
}

}  // namespace treadle::cuda
