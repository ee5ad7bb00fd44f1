#include <cublas_v2.h>
#include <cuda.h>

#include <cstdlib>
#include <map>
#include <mutex>
#include <new>
#include <string>
#include <utility>

#include "core/kernels.h"
#include "cuda/ptx/launch.h"

namespace treadle::cuda {
namespace {

constexpr uint64_t kKeptPoolBytes = 256 << 20;  // beyond this, a synchronization returns scratch memory

constexpr int kDefaultSharedBytes = 48 << 10;
constexpr int kPortableClusterBlocks = 8;
constexpr int64_t kBlasWorkspaceBytes = 32 << 20;

struct DeviceState {
  int index = -1;
  DeviceLimits limits{};
  bool runs_sm90_code = false;    // not so in a build for sm_80 alone, whatever the device
  cudaMemPool_t pool = nullptr;   // of the default allocator
  cublasHandle_t blas = nullptr;  // made at first use
  std::mutex blas_mutex;
};

thread_local DeviceState* current_state = nullptr;
thread_local cudaStream_t stream_in_scope = nullptr;

// Setting up is not part of any graph, so it may happen while one is being captured.
class OutsideCapture {
 public:
  OutsideCapture() { check_status(cudaThreadExchangeStreamCaptureMode(&mode_)); }
  ~OutsideCapture() { cudaThreadExchangeStreamCaptureMode(&mode_); }

 private:
  cudaStreamCaptureMode mode_ = cudaStreamCaptureModeRelaxed;
};

int get_attribute(cudaDeviceAttr which, int device) {
  int value = 0;
  check_status(cudaDeviceGetAttribute(&value, which, device));
  return value;
}

__global__ void probe_architecture() {}

void init_device_state(DeviceState& state, int device) {
  const int major = get_attribute(cudaDevAttrComputeCapabilityMajor, device);
  if (major < 8) {
    throw Unsupported("CUDA device " + std::to_string(device) + " has compute capability " +
                      std::to_string(major) + ", but 8 or later is needed");
  }
  const OutsideCapture outside;
  cudaFuncAttributes compiled{};
  check_status(cudaFuncGetAttributes(&compiled, probe_architecture));
  state.index = device;
  const bool is_held_to_sm80 = std::getenv("TREADLE_CUDA_SM80_KERNELS") != nullptr;
  state.runs_sm90_code = compiled.ptxVersion >= 90 && !is_held_to_sm80;
  state.limits = {get_attribute(cudaDevAttrMultiProcessorCount, device),
                  get_attribute(cudaDevAttrMaxSharedMemoryPerBlockOptin, device),
                  major == 9 && !is_held_to_sm80, state.runs_sm90_code ? kPortableClusterBlocks : 1};
  cudaMemPoolProps properties{};
  properties.allocType = cudaMemAllocationTypePinned;
  properties.location = {cudaMemLocationTypeDevice, device};
  check_status(cudaMemPoolCreate(&state.pool, &properties));
  uint64_t kept = kKeptPoolBytes;
  check_status(cudaMemPoolSetAttribute(state.pool, cudaMemPoolAttrReleaseThreshold, &kept));
}

DeviceState& get_device_state(int device) {
  static std::mutex mutex;
  static std::map<int, DeviceState> states;
  const std::lock_guard lock(mutex);
  DeviceState& state = states[device];
  if (state.pool == nullptr) init_device_state(state, device);
  return state;
}

CudaAllocator::Allocation allocate_from_pool(int64_t byte_count, int /*device_index*/, void* stream) {
  void* memory = nullptr;
  check_status(
      cudaMallocFromPoolAsync(&memory, byte_count, current_state->pool, static_cast<cudaStream_t>(stream)));
  return {memory, memory};
}

void release_to_pool(void* memory, void* stream) { cudaFreeAsync(memory, static_cast<cudaStream_t>(stream)); }

CudaAllocator scratch_allocator{allocate_from_pool, release_to_pool};

// Looked up, so that the library loads on a machine without the driver.
template <typename Function>
Function get_driver_function(const char* name) {
  void* function = nullptr;
  check_status(cudaGetDriverEntryPointByVersion(name, &function, 12000, cudaEnableDefault, nullptr));
  check_status(function != nullptr ? cudaSuccess : cudaErrorInsufficientDriver);
  return reinterpret_cast<Function>(function);
}

void check_blas(cublasStatus_t status) {
  if (status == CUBLAS_STATUS_ALLOC_FAILED) throw std::bad_alloc();
  if (status != CUBLAS_STATUS_SUCCESS)
    throw std::runtime_error(std::string("treadle: cuBLAS: ") + cublasGetStatusString(status));
}

cudaDataType get_cuda_type(DType dtype) {
  return dtype == DType::kBFloat16 ? CUDA_R_16BF : dtype == DType::kFloat16 ? CUDA_R_16F : CUDA_R_32F;
}

}  // namespace

void check_status(cudaError_t status) {
  if (status == cudaSuccess) return;
  cudaGetLastError();  // or the next launch would report it again
  if (status == cudaErrorMemoryAllocation) throw std::bad_alloc();
  throw std::runtime_error(std::string("treadle: CUDA: ") + cudaGetErrorString(status));
}

// The device is always selected, because cuBLAS needs a context and a new thread has none. The caller gets
// back its context rather than its device: selecting a device that it has never used would set up a context
// there.
StreamScope::StreamScope(int device, void* stream) {
  static const auto get_context = get_driver_function<decltype(&cuCtxGetCurrent)>("cuCtxGetCurrent");
  static const auto set_context = get_driver_function<decltype(&cuCtxSetCurrent)>("cuCtxSetCurrent");
  CUcontext previous = nullptr;
  get_context(&previous);
  restore_ = {this, [previous](void* /*scope*/) { set_context(previous); }};
  check_status(cudaSetDevice(device));
  current_state = &get_device_state(device);
  stream_in_scope = static_cast<cudaStream_t>(stream);
}

DeviceLimits get_device_limits() { return current_state->limits; }

void launch_function(const void* function, const void* argument, const LaunchShape& shape,
                     std::atomic<uint64_t>& configured_devices) {
  check_status(shape.blocks <= std::numeric_limits<int32_t>::max() ? cudaSuccess
                                                                   : cudaErrorInvalidConfiguration);
  const uint64_t device_bit = current_state->index < 64 ? uint64_t{1} << current_state->index : 0;
  if (shape.shared_bytes > kDefaultSharedBytes && (configured_devices & device_bit) == 0) {
    check_status(cudaFuncSetAttribute(function, cudaFuncAttributeMaxDynamicSharedMemorySize,
                                      current_state->limits.shared_bytes));
    configured_devices |= device_bit;
  }
  std::array<cudaLaunchAttribute, 2> attributes{};
  attributes[0].id = cudaLaunchAttributeProgrammaticStreamSerialization;
  attributes[0].val.programmaticStreamSerializationAllowed = 1;
  attributes[1].id = cudaLaunchAttributeClusterDimension;
  attributes[1].val.clusterDim = {static_cast<unsigned>(shape.cluster_blocks), 1, 1};
  // Code compiled for sm_80 does not wait for the kernel before it, so it must not be scheduled early.
  const unsigned attribute_count = !current_state->runs_sm90_code ? 0 : shape.cluster_blocks > 1 ? 2 : 1;
  const cudaLaunchConfig_t config{
      dim3(shape.blocks), dim3(shape.threads), static_cast<size_t>(shape.shared_bytes),
      stream_in_scope,    attributes.data(),   attribute_count};
  void* arguments = const_cast<void*>(argument);
  check_status(cudaLaunchKernelExC(&config, function, &arguments));
}

CudaAllocator set_allocator(const CudaAllocator& allocator) {
  return std::exchange(scratch_allocator, allocator);
}

CudaAllocator::Allocation allocate_bytes(int64_t bytes) {
  return scratch_allocator.allocate(bytes, current_state->index, stream_in_scope);
}
void FreeBuffer::operator()(void* /*memory*/) const { scratch_allocator.release(handle, stream_in_scope); }

void clear_bytes(void* memory, int64_t bytes) {
  check_status(cudaMemsetAsync(memory, 0, bytes, stream_in_scope));
}

// TMA checks bounds only against fixed sizes, so the token axis becomes two axes of the same stride. The
// inner one has the size of a box, and starting it at `tokens - valid_tokens` puts the box's last tokens out
// of bounds. The outer one is at `first_token + valid_tokens`, and the base address is `tokens` earlier.
std::optional<TmaDescriptor> make_tma_descriptor(const TokenView& view, int heads, int tokens) {
  static const auto encode = get_driver_function<decltype(&cuTensorMapEncodeTiled)>("cuTensorMapEncodeTiled");
  for (int axis = 0; axis < 4; ++axis) {
    if (view.shape[axis] > 1 && view.strides[axis] <= 0) return std::nullopt;
  }
  const auto get_stride = [&](int axis) { return std::max<int64_t>(view.strides[axis], 16); };
  const std::array<int64_t, 5> shape = {view.shape[3], view.shape[2], tokens, view.shape[1] + 1,
                                        view.shape[0]};
  const std::array<int64_t, 4> strides = {get_stride(2), get_stride(1), get_stride(1), get_stride(0)};
  const std::array<int, 5> box = {64, heads, tokens, 1, 1};
  const std::array<cuuint32_t, 5> element_strides = {1, 1, 1, 1, 1};
  TmaDescriptor descriptor;
  const CUresult status = encode(
      reinterpret_cast<CUtensorMap*>(&descriptor), CU_TENSOR_MAP_DATA_TYPE_UINT16, 5,
      view.data - tokens * get_stride(1), reinterpret_cast<const cuuint64_t*>(shape.data()),
      reinterpret_cast<const cuuint64_t*>(strides.data()), reinterpret_cast<const cuuint32_t*>(box.data()),
      element_strides.data(), CU_TENSOR_MAP_INTERLEAVE_NONE, CU_TENSOR_MAP_SWIZZLE_128B,
      CU_TENSOR_MAP_L2_PROMOTION_L2_128B, CU_TENSOR_MAP_FLOAT_OOB_FILL_NONE);
  return status == CUDA_SUCCESS ? std::optional(descriptor) : std::nullopt;
}

void run_blas_gemm(const BlasGemm& gemm) {
  const auto& [a, b, c, rows, columns, k, count, alpha, beta] = gemm;
  const std::lock_guard lock(current_state->blas_mutex);
  cublasHandle_t& blas = current_state->blas;
  if (blas == nullptr) {
    const OutsideCapture outside;
    check_blas(cublasCreate(&blas));
    check_blas(cublasSetMathMode(blas, CUBLAS_MATH_DISALLOW_REDUCED_PRECISION_REDUCTION));
  }
  check_blas(cublasSetStream(blas, stream_in_scope));
  // Its own workspace would be shared between streams, which costs repeatable bits.
  const Buffer<std::byte> workspace = allocate<std::byte>(kBlasWorkspaceBytes);
  check_blas(cublasSetWorkspace(blas, workspace.get(), kBlasWorkspaceBytes));
  const auto operation = [](const BlasMatrix& of) { return of.is_transposed ? CUBLAS_OP_T : CUBLAS_OP_N; };
  check_blas(cublasGemmStridedBatchedEx_64(
      blas, operation(a), operation(b), rows, columns, k, &alpha, a.data, get_cuda_type(a.dtype), a.leading,
      a.batch_stride, b.data, get_cuda_type(b.dtype), b.leading, b.batch_stride, &beta, c.data,
      get_cuda_type(c.dtype), c.leading, c.batch_stride, count, CUBLAS_COMPUTE_32F, CUBLAS_GEMM_DEFAULT));
}

}  // namespace treadle::cuda
