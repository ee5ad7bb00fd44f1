#include "transfer.h"

#include <cuda_runtime.h>

#include <stdexcept>

namespace treadle::test {
namespace {

void check(cudaError_t status) {
  if (status != cudaSuccess) throw std::runtime_error(cudaGetErrorString(status));
}

}  // namespace

void* to_device(const void* host, size_t bytes) {
  void* device = nullptr;
  check(cudaMalloc(&device, bytes));
  check(cudaMemcpy(device, host, bytes, cudaMemcpyHostToDevice));
  return device;
}

void to_host(void* host, const void* device, size_t bytes) {
  check(cudaDeviceSynchronize());
  check(cudaMemcpy(host, device, bytes, cudaMemcpyDeviceToHost));
}

void free_device(void* device) { cudaFree(device); }

}  // namespace treadle::test
