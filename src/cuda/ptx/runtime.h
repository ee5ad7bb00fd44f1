// The host runtime: streams, scratch memory, TMA descriptors and cuBLAS. Nothing here waits for it, so a
// graph can capture any call.
#pragma once

#include <functional>
#include <memory>
#include <optional>

#include "core/views.h"
#include "treadle/cuda.h"

namespace treadle::cuda {

// Makes a device and a stream current on this thread, for everything below and for launch().
class StreamScope {
 public:
  StreamScope(int device, void* stream);

 private:
  std::unique_ptr<void, std::function<void(void*)>> restore_;
};

struct DeviceLimits {
  int multiprocessors;
  int shared_bytes;  // of one block
  bool is_hopper;    // it has what ptx/hopper.h needs
  int max_cluster_blocks;
};
DeviceLimits get_device_limits();

struct LaunchShape {
  int64_t blocks;
  int threads;
  int shared_bytes;
  int cluster_blocks;
};

// Device memory that is allocated and freed in stream order, so it may be dropped once its work is queued.
struct FreeBuffer {
  void* handle = nullptr;

  void operator()(void* memory) const;
};
template <typename T>
using Buffer = std::unique_ptr<T, FreeBuffer>;

CudaAllocator set_allocator(const CudaAllocator& allocator);
CudaAllocator::Allocation allocate_bytes(int64_t bytes);
void clear_bytes(void* memory, int64_t bytes);

template <typename T>
Buffer<T> allocate(int64_t count) {
  if (count == 0) return {};
  const auto [data, handle] = allocate_bytes(count * sizeof(T));
  return {static_cast<T*>(data), FreeBuffer{handle}};
}

template <typename T>
Buffer<T> allocate_zeros(int64_t count) {
  Buffer<T> buffer = allocate<T>(count);
  if (count > 0) clear_bytes(buffer.get(), count * sizeof(T));
  return buffer;
}

// Describes boxes of 64 channels x `heads` x `tokens` of a tensor of 16-bit elements. In shared memory a box
// is rows of 128 bytes, token by token, with 16-byte chunk c of row r at chunk c ^ (r % 8).
struct alignas(64) TmaDescriptor {
  std::array<std::byte, 128> opaque;
};
// Nothing if TMA cannot address the tensor.
std::optional<TmaDescriptor> make_tma_descriptor(const TokenView& view, int heads, int tokens);

struct TmaBox {
  int batch;
  int first_token;
  int head;
  int channel;
  int tokens;        // as in the descriptor
  int valid_tokens;  // from 0 to `tokens`; the transfer does not access global memory beyond these
};

// A batch of column-major matrices. Strides count elements.
struct BlasMatrix {
  void* data;
  DType dtype;
  bool is_transposed;
  int64_t leading;
  int64_t batch_stride;
};

// c = alpha * a @ b + beta * c, summed in fp32. With beta 0, c is not read.
struct BlasGemm {
  BlasMatrix a, b, c;
  int64_t rows, columns, k, count;
  float alpha, beta;
};
void run_blas_gemm(const BlasGemm& gemm);

}  // namespace treadle::cuda
