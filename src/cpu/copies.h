// Fills of rows and padding. They only move bytes, and so are compiled once, for the baseline ISA.
#pragma once

#include "core/problems.h"

namespace treadle::cpu {

void fill(Row row, int64_t count, float value);
// Sets every head and channel of `tokens`.
void fill(const TokenView& view, int64_t batch, Interval tokens, float value);
// Sets the tokens that belong to no sequence. Does nothing if `view` is absent.
void fill_padding(const TokenView& view, const Sequences& sequences, float value);

}  // namespace treadle::cpu
