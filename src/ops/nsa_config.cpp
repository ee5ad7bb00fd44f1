#include "ops/check.h"
#include "treadle/nsa.h"

namespace treadle::nsa {

void validate(const Config& config) {
  const Check check("nsa.Config");
  const auto require_at_least = [&](std::string_view name, int64_t value, int64_t min_value) {
    check.require_true(value >= min_value && value <= std::numeric_limits<int32_t>::max(),
                       "{} must be at least {} and below 2^31, but is {}", name, min_value, value);
  };
  require_at_least("compress_block", config.compress_block, 1);
  require_at_least("compress_stride", config.compress_stride, 1);
  require_at_least("select_block", config.select_block, 1);
  require_at_least("select_count", config.select_count, 1);
  require_at_least("first_blocks", config.first_blocks, 0);
  require_at_least("local_blocks", config.local_blocks, 0);
  require_at_least("window", config.window, 1);
  check.require_true(config.compress_block % config.compress_stride == 0 &&
                         config.select_block % config.compress_stride == 0,
                     "compress_stride is {}, but must divide compress_block ({}) and select_block ({})",
                     config.compress_stride, config.compress_block, config.select_block);
  check.require_true(config.first_blocks + config.local_blocks <= config.select_count,
                     "first_blocks and local_blocks force {} blocks, but select_count is {}",
                     config.first_blocks + config.local_blocks, config.select_count);
}

}  // namespace treadle::nsa
