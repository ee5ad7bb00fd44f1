// Generates NSA configurations.
#pragma once

#include <algorithm>

#include "argument_generator.h"
#include "treadle/nsa.h"

namespace treadle::fuzz {

inline nsa::Config draw_valid_config(ArgumentGenerator& generator) {
  const int64_t stride = generator.draw_positive_size(3);
  const int64_t first = generator.draw_size(2);
  const int64_t local = generator.draw_size(2);
  return {.compress_block = stride * generator.draw_positive_size(3),
          .compress_stride = stride,
          .select_block = stride * generator.draw_positive_size(3),
          .select_count = std::max<int64_t>(1, first + local + generator.draw_size(3)),
          .first_blocks = first,
          .local_blocks = local,
          .window = 1,
          .alignment = generator.draw_one_in(2) ? nsa::Alignment::kCann : nsa::Alignment::kOverlap};
}

inline nsa::Config mutate_config(ArgumentGenerator& generator, nsa::Config config) {
  for (int64_t* field : {&config.compress_block, &config.compress_stride, &config.select_block,
                         &config.select_count, &config.first_blocks, &config.local_blocks, &config.window}) {
    *field = generator.mutate_integer(*field);
  }
  return config;
}

}  // namespace treadle::fuzz
