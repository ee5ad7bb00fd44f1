// A quantized copy of the keys and values of a prefill, made once per call.
#pragma once

#include "cpu/forward_schedule.h"
#include "cpu/gemm/quantizer.h"

namespace treadle::cpu::TREADLE_ISA {

// Each visible key of each KV head has a record: the quantized key, its Scales, and the quantized value.
class QuantizedKv {
 public:
  struct Scales {
    float key;
    float value;
  };

  // Stays empty unless `compute` is quantized and supports the inputs. Contains only the sequences that read
  // each key often enough to amortize quantization, which excludes decoding.
  QuantizedKv(const AttentionProblem& problem, const ForwardSchedule& schedule, const ComputeTraits& compute);

  const ComputeTraits& get_compute() const { return compute_; }
  bool contains(const SequencePlan& plan) const {
    return !first_record_.empty() && first_record_[plan.sequence.batch] >= 0;
  }
  int64_t get_record_bytes() const { return record_bytes_; }
  int64_t get_scales_offset() const { return scales_offset_; }
  int64_t get_value_offset() const { return value_offset_; }

  // Returns the record of the sequence's first visible key.
  std::byte* get_records(const SequencePlan& plan, int64_t kv_head) const {
    const int64_t record = first_record_[plan.sequence.batch] + kv_head * plan.visible.get_key_range().size();
    return reinterpret_cast<std::byte*>(memory_.get()) + record * get_record_bytes();
  }

 private:
  void quantize(const SequencePlan& plan, Interval keys) const;

  const AttentionProblem& problem_;
  const ComputeTraits& compute_;
  int64_t scales_offset_ = 0;  // in bytes from the start of a record, as is value_offset_
  int64_t value_offset_ = 0;
  int64_t record_bytes_ = 0;
  std::vector<int64_t> first_record_;  // by batch index; -1 for a sequence that is not quantized
  SharedFloats memory_;
};

}  // namespace treadle::cpu::TREADLE_ISA
