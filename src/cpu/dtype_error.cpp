#include "cpu/dtype_error.h"

#include <format>
#include <stdexcept>
#include <utility>

namespace treadle::cpu {

void throw_unsupported_dtype(DType dtype) {
  throw std::logic_error(
      std::format("a CPU kernel has no storage format for DType {}", std::to_underlying(dtype)));
}

}  // namespace treadle::cpu
