// One call of an operator, or of its backward pass, with arguments from the fuzzer.
#pragma once

#include "argument_generator.h"

namespace treadle::fuzz {

void call_attention(ArgumentGenerator& generator);
void call_sparse_attention(ArgumentGenerator& generator);
void call_compressed_attention(ArgumentGenerator& generator);

void call_append_kv(ArgumentGenerator& generator);
void call_compress(ArgumentGenerator& generator);
void call_append_compressed(ArgumentGenerator& generator);
void call_merge_attention(ArgumentGenerator& generator);
void call_gated_sum(ArgumentGenerator& generator);
void call_rotary(ArgumentGenerator& generator);
void call_position_tables(ArgumentGenerator& generator);

void call_baddbmm(ArgumentGenerator& generator);
void call_grouped_matmul(ArgumentGenerator& generator);
void call_grouped_bias(ArgumentGenerator& generator);

void call_quantization(ArgumentGenerator& generator);
void call_linear(ArgumentGenerator& generator);
void call_apply_moe(ArgumentGenerator& generator);

}  // namespace treadle::fuzz
