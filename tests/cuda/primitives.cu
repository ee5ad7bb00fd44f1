// Prints what each primitive of src/cuda/ptx gives on fixed inputs. The GPU and the CUDA emulator must both
// print primitives.txt, so every value is exact, or is the verdict of a comparison within the primitive's
// tolerance.

#include <cstdio>
#include <limits>
#include <stdexcept>
#include <vector>

#include "cuda/ptx/device.h"
#include "cuda/ptx/launch.h"
#include "cuda/tile/dequantize.h"
#include "transfer.h"

namespace treadle::cuda {
namespace {

constexpr int kWarp = 32;
constexpr int kMaxRows = 9;
constexpr int kSharedBytes = 64 << 10;  // more than a kernel gets without asking

// Ties and their neighbours in bf16 and fp16, each type's largest and smallest numbers, and the special ones.
const std::vector<float> kEdgeValues = {
    0.0F,        -0.0F,           1.0F,          -2.5F,
    0x1.01p0F,   0x1.03p0F,       0x1.010002p0F, 0x1.02fffep0F,
    0x1.002p0F,  0x1.006p0F,      0x1.002002p0F, 0x1.005ffep0F,
    65504.0F,    65519.0F,        65520.0F,      -1e5F,
    0x1.fep127F, 0x1.fefffep127F, 0x1.ffp127F,   0x1p-14F,
    0x1p-24F,    0x1p-25F,        0x1.8p-25F,    0x1.8p-24F,
    0x1p-126F,   0x1p-133F,       0x1.8p-133F,   0.1F,
    -1e-3F,      kInfinity,       -kInfinity,    std::numeric_limits<float>::quiet_NaN()};

template <typename T>
struct OnDevice {
  size_t size;
  std::unique_ptr<void, void (*)(void*)> memory;

  explicit OnDevice(const std::vector<T>& values)
      : size(values.size()), memory(test::to_device(values.data(), size * sizeof(T)), test::free_device) {}
  T* get() const { return static_cast<T*>(memory.get()); }
};

template <typename T>
std::vector<T> copy_to_host(const OnDevice<T>& array) {
  std::vector<T> copy(array.size);
  test::to_host(copy.data(), array.get(), array.size * sizeof(T));
  return copy;
}

// Starts as zeros.
struct alignas(8) Accumulator {
  std::array<float, 2> pair;
  float single;
  int count;
  uint32_t bits;
  int finished_blocks;
};

// The arguments of a probe kernel. Each record() is a row of the output, with a column for each thread of one
// block.
struct ProbeContext {
  const float* edge_values;
  Accumulator* sums;
  int* rows;
  int* row_count;
  int recorded = 0;

  template <typename T>
  TREADLE_DEVICE void record(T value) {
    rows[recorded++ * get_thread_count() + get_thread_index()] = static_cast<int>(value);
    if (get_thread_index() == 0) *row_count = recorded;
  }
};

// From -4 to 4, with no symmetry that could hide a wrong layout.
constexpr int make_small_number(uint32_t index) {
  const uint32_t result = (index + 1) * 0x9e3779b1;
  return static_cast<int>(((result ^ result >> 15) * 0x85ebca6b >> 16) % 9) - 4;
}

struct Indices {
  TREADLE_DEVICE static void run(ProbeContext context) {
    if (get_block_index() != 1) return;
    context.record(get_thread_index());
    context.record(100 * get_thread_count() + get_block_count());
  }
};

struct Barriers {
  TREADLE_DEVICE static void run(ProbeContext context) {
    const int thread = get_thread_index();
    int* slots = reinterpret_cast<int*>(get_shared_memory() + kSharedBytes) - get_thread_count();
    slots[thread] = 3 * thread;
    sync_warp();
    context.record(slots[thread ^ 5]);
    sync_block();
    context.record(slots[get_thread_count() - 1 - thread]);
    context.record(sync_block_any(thread == 37));
    context.record(sync_block_any(false));
  }
};

struct WarpExchanges {
  TREADLE_DEVICE static void run(ProbeContext context) {
    const int lane = get_thread_index();
    const int value = lane * make_small_number(lane);
    context.record(shuffle(lane, 5 * lane - 3));  // lane numbers wrap, from below too
    context.record(shuffle(static_cast<float>(value), lane ^ 9));
    context.record(shuffle(int64_t{value} << 32 | lane, 31 - lane) >> 30);
    context.record(ballot(value > 0) >> lane & 3);
    context.record(warp_sum(value));
    context.record(warp_min(value));
    context.record(warp_max(value));
    context.record(warp_or(1U << (value & 14)));
    context.record(count_ones(0xf0f1U * lane << 11));
  }
};

// The block that finishes last reads what all have added.
struct Atomics {
  TREADLE_DEVICE static void run(ProbeContext context) {
    Accumulator& sums = *context.sums;
    const int thread = get_thread_index();
    atomic_add(&sums.count, thread);
    atomic_add(&sums.single, 0.5F);
    atomic_add_pair(sums.pair.data(), 1, -2);
    atomic_or(&sums.bits, 1U << (get_block_index() + thread % 2 * 8));
    fence();
    sync_block();
    if (!sync_block_any(thread == 0 && atomic_add(&sums.finished_blocks, 1) == get_block_count() - 1)) return;
    fence();
    context.record(sums.single);
    context.record(sums.pair[thread % 2]);
    context.record(atomic_add(&sums.count, 0));
    context.record(atomic_add(&sums.bits, 0U));
  }
};

struct AsynchronousCopies {
  TREADLE_DEVICE static void run(ProbeContext context) {
    const int lane = get_thread_index();
    auto* words = reinterpret_cast<uint32_t*>(get_shared_memory()) + 4 * lane;
    for (int i = 0; i < 4; ++i) words[i] = 7;
    const float* from = context.edge_values + 4 + lane % 6 * 4;
    copy_async(reinterpret_cast<std::byte*>(words), reinterpret_cast<const std::byte*>(from), lane % 17);
    wait_copies();
    for (int i = 0; i < 4; ++i) context.record(words[i]);
    copy_async(reinterpret_cast<std::byte*>(words), nullptr, 0);
    commit_copies();
    copy_async(reinterpret_cast<std::byte*>(words + 4 * kWarp), reinterpret_cast<const std::byte*>(from), 16);
    commit_copies();
    wait_older_copies();
    context.record(words[3]);
    copy_word_async(reinterpret_cast<std::byte*>(words + 1), reinterpret_cast<const std::byte*>(from + 3), 4);
    wait_copies();
    context.record(words[1]);
  }
};

// Each element holds its own index, and the lanes name the rows out of order.
template <bool Transposed>
struct MatrixLoads {
  TREADLE_DEVICE static void run(ProbeContext context) {
    const int lane = get_thread_index();
    auto* elements = reinterpret_cast<uint16_t*>(get_shared_memory());
    for (int i = 8 * lane; i < 8 * lane + 8; ++i) elements[i] = i;
    sync_warp();
    for (const uint32_t word :
         load_matrices<Transposed>(get_shared_memory() + (11 * lane + 3) % kWarp * 16)) {
      context.record(word & 0xffff);
      context.record(word >> 16);
    }
  }
};

template <typename Element>
struct Mmas {
  TREADLE_DEVICE static uint32_t word(float first, float second) {
    if constexpr (sizeof(Element) == 2) {
      return round_pair<Element>(first, second);
    } else {
      return std::bit_cast<uint32_t>(first);
    }
  }

  // One element of the MMA of two constant matrices, over K.
  TREADLE_DEVICE static float compute_mma(float a, float b) {
    std::array<float, 4> c{};
    mma<Element>(c, {word(a, a), word(a, a), word(a, a), word(a, a)}, word(b, b), word(b, b));
    return c[0] * sizeof(Element) / 32;
  }

  TREADLE_DEVICE static void run(ProbeContext context) {
    const auto number = [](int index) {
      return static_cast<float>(make_small_number(16 * get_thread_index() + index));
    };
    const auto operand = [&](int index) { return word(number(2 * index), number(2 * index + 1)); };
    std::array<float, 4> c{number(12), number(13), number(14), number(15)};
    mma<Element>(c, {operand(0), operand(1), operand(2), operand(3)}, operand(4), operand(5));
    for (const float value : c) context.record(value);
    context.record(compute_mma(0x1p-24F, 0x1p10F) * 0x1p14F);    // a subnormal in fp16 counts
    context.record((compute_mma(0x1.007p0F, 1) - 1) * 0x1p12F);  // tf32 cuts, and does not round
    context.record(std::isnan(compute_mma(kInfinity, 0)));
  }
};

// The bits of a NaN are not specified.
template <typename Element>
struct Conversions {
  TREADLE_DEVICE static void run(ProbeContext context) {
    const float value = context.edge_values[get_thread_index()];
    const uint32_t word = round_pair<Element>(value, -3);
    const std::array<float, 2> widened = widen_pair<Element>(word);
    context.record(std::isnan(value) ? 0 : word & 0xffff);
    context.record(word >> 16);
    context.record(std::isnan(widened[0]) ? -1 : std::bit_cast<int>(widened[0]));
    context.record(widened[1]);
  }
};

// Each lane counts the wrong results for its share of all 256 codes, in each byte of a word.
template <typename Code>
struct CodeConversions {
  TREADLE_DEVICE static int count_errors(uint32_t codes, const std::array<float, 4>& actual) {
    int error_count = 0;
    for (int i = 0; i < 4; ++i) {
      const auto expected = static_cast<float>(std::bit_cast<Code>(static_cast<uint8_t>(codes >> 8 * i)));
      error_count += std::isnan(expected) ? !std::isnan(actual[i])
                                          : std::bit_cast<int>(actual[i]) != std::bit_cast<int>(expected);
    }
    return error_count;
  }

  template <typename Element, ByteOrder Order>
  TREADLE_DEVICE static std::array<float, 4> convert_through_pairs(uint32_t codes) {
    const std::array<uint32_t, 2> pairs = convert_to_pairs<Element, Code, Order>(codes);
    const std::array<float, 2> first = widen_pair<Element>(pairs[0]);
    const std::array<float, 2> second = widen_pair<Element>(pairs[1]);
    if (Order == ByteOrder::kAdjacent) return {first[0], first[1], second[0], second[1]};
    return {first[0], second[0], first[1], second[1]};
  }

  TREADLE_DEVICE static void run(ProbeContext context) {
    int error_count = 0;
    for (uint32_t code = get_thread_index(); code < 256; code += kWarp) {
      const uint32_t codes = code * 0x01010101 ^ 0xc3a55a00;
      error_count += count_errors(codes, convert_through_pairs<Float16, ByteOrder::kAdjacent>(codes)) +
                     count_errors(codes, convert_through_pairs<Float16, ByteOrder::kInterleaved>(codes)) +
                     count_errors(codes, convert_through_pairs<BFloat16, ByteOrder::kAdjacent>(codes)) +
                     count_errors(codes, convert_through_pairs<BFloat16, ByteOrder::kInterleaved>(codes)) +
                     count_errors(codes, convert_to_floats<Code>(codes));
    }
    context.record(error_count);
  }
};

struct Arithmetic {
  TREADLE_DEVICE static void run(ProbeContext context) {
    const auto lane = static_cast<float>(get_thread_index());
    const float exponent = 8.13F * lane - 125.5F;
    context.record(std::fabs(fast_exp2(exponent) / std::exp2(static_cast<double>(exponent)) - 1) <= 0x1p-22);
    context.record(fast_exp2(lane * 0) == 1);
    context.record(fast_exp2(-126.5F - lane) == 0 && fast_exp2(lane - kInfinity) == 0);
    context.record(fast_exp2(128 + lane) == kInfinity &&
                   std::isnan(fast_exp2(context.edge_values[kWarp - 1])));
    const float near_one =
        1 + lane * 0x1p-12F;  // for odd lanes, its square loses a bit that fusing would keep
    context.record((multiply_rounded(near_one, near_one) - 1) * 0x1p24F);
    context.record(std::fabs(fast_reciprocal(lane + 3) * static_cast<double>(lane + 3) - 1) <= 0x1p-22);
  }
};

struct Assertion {
  TREADLE_DEVICE static void run(ProbeContext /*context*/) {
    require(get_thread_index() != 9, "this one is meant to fail");
  }
};

template <typename Probe>
struct ProbeKernel {
  static constexpr int kMaxThreads = 2 * kWarp;
  ProbeContext context;

  TREADLE_DEVICE void operator()() const {
    require(get_thread_index() < kMaxThreads, "a block is too large");
    Probe::run(context);
  }
};

template <typename Probe>
void print_probe(const char* name, int blocks = 1, int threads = kWarp) {
  const OnDevice edge_values(kEdgeValues);
  const OnDevice rows(std::vector<int>(kMaxRows * threads));
  const OnDevice row_count(std::vector<int>(1));
  const Buffer<Accumulator> sums = allocate_zeros<Accumulator>(1);
  const ProbeContext context{edge_values.get(), sums.get(), rows.get(), row_count.get()};
  launch(ProbeKernel<Probe>{context}, blocks, threads, kSharedBytes);
  const std::vector<int> values = copy_to_host(rows);
  for (int row = 0; row < copy_to_host(row_count).front(); ++row) {
    std::printf("%s %d:", name, row);
    for (int thread = 0; thread < threads; ++thread) std::printf(" %d", values[row * threads + thread]);
    std::printf("\n");
  }
}

// Two matrices with room for 5 x 5 elements each, of which a GEMM leaves some unused.
class Matrices {
 public:
  Matrices(DType dtype, int seed, float factor) : dtype_(dtype), bytes_(fill(dtype, seed, factor)) {}

  BlasMatrix view(bool is_transposed) const {
    return {bytes_.get(), dtype_, is_transposed, kSide, kSide * kSide};
  }
  void print() const {
    const std::vector<std::byte> bytes = copy_to_host(bytes_);
    for (int i = 0; i < kElements; ++i) {
      const float value = read_float(&bytes[i * size_of(dtype_)], dtype_);
      std::isnan(value) ? std::printf(" nan") : std::printf(" %d", static_cast<int>(value));
    }
    std::printf("\n");
  }

 private:
  static constexpr int kSide = 5;
  static constexpr int kElements = 2 * kSide * kSide;

  static std::vector<std::byte> fill(DType dtype, int seed, float factor) {
    std::vector<std::byte> bytes(kElements * size_of(dtype));
    for (int i = 0; i < kElements; ++i)
      write_float(&bytes[i * size_of(dtype)], dtype, factor * make_small_number(seed * kElements + i));
    return bytes;
  }

  DType dtype_;
  OnDevice<std::byte> bytes_;
};

// With beta 0, c starts as NaN.
void print_blas(const char* name, DType operands, DType result) {
  const Matrices a(operands, 0, 1);
  const Matrices b(operands, 1, 1);
  for (int form = 0; form < 4; ++form) {
    const float beta = form == 0 ? 0 : -1;
    const Matrices c(result, 2, beta == 0 ? kEdgeValues.back() : 1);
    run_blas_gemm({a.view(form % 2 == 1), b.view(form / 2 == 1), c.view(false), 3, 4, 5, 2, 2, beta});
    std::printf("blas_multiply %s %d:", name, form);
    c.print();
  }
}

void print_all() {
  const StreamScope scope(0, nullptr);
  print_probe<Indices>("indices", 3, 2 * kWarp);
  print_probe<Barriers>("barriers", 1, 2 * kWarp);
  print_probe<WarpExchanges>("warp exchanges");
  print_probe<Atomics>("atomics", 7);
  print_probe<AsynchronousCopies>("copy_async");
  print_probe<MatrixLoads<false>>("load_matrices");
  print_probe<MatrixLoads<true>>("load_matrices transposed");
  print_probe<Conversions<BFloat16>>("conversions bf16");
  print_probe<Conversions<Float16>>("conversions fp16");
  print_probe<CodeConversions<Int8>>("conversion errors int8");
  print_probe<CodeConversions<Float8>>("conversion errors fp8");
  print_probe<Mmas<BFloat16>>("mma bf16");
  print_probe<Mmas<Float16>>("mma fp16");
  print_probe<Mmas<float>>("mma tf32");
  print_probe<Arithmetic>("arithmetic");
  print_blas("fp32", DType::kFloat32, DType::kFloat32);
  print_blas("bf16", DType::kBFloat16, DType::kBFloat16);
  print_blas("fp16", DType::kFloat16, DType::kFloat16);
  print_blas("bf16 to fp32", DType::kBFloat16, DType::kFloat32);
  print_blas("fp16 to fp32", DType::kFloat16, DType::kFloat32);
  try {  // last, because a GPU runs nothing after it
    print_probe<Assertion>("require");
  } catch (const std::runtime_error&) {
    std::printf("require: stops the kernel\n");
  }
}

}  // namespace
}  // namespace treadle::cuda

int main() { treadle::cuda::print_all(); }
