#include "compare.h"
#include "ops/decoder_operators.h"

namespace treadle::test {
namespace {

class CudaDecoder : public OnCuda {};

TEST_P(CudaDecoder, RmsNormMatchesTheCpu) {
  for (const int64_t width : {5, 576, 2883}) {
    const Array x = random({2, 2, width});
    const Array addend = random({2, 2, width});
    const Array weight = Array::make_random(DType::kFloat32, {width});
    const Array out = make_blank({2, 2, width});
    expect_same_as_cpu(
        [&](DeviceCopies& on) { apply_rms_norm(on(x), {on(weight), 0.25}, on(out), {on(addend), on(x)}); });
    expect_same_as_cpu([&](DeviceCopies& on) { apply_rms_norm(on(x), {on(weight), 0}, on(x)); });
  }
}

TEST_P(CudaDecoder, GatedActivationMatchesTheCpu) {
  const Array gate = random({9, 301});
  const Array up = random({9, 301});
  for (const Activation activation : {Activation::kSwiGlu, Activation::kGeGlu})
    expect_same_as_cpu(
        [&](DeviceCopies& on) { apply_gated_activation(on(gate), on(up), on(gate), activation); });
}

TEST_P(CudaDecoder, ExpertSelectionMatchesTheCpu) {
  const Array logits = Array::make_random(DType::kFloat32, {300, 19});
  const Array indices(DType::kInt32, {300, 4});
  const Array weights(DType::kFloat32, {300, 4});
  for (const bool normalizes : {false, true})
    expect_same_as_cpu(
        [&](DeviceCopies& on) { select_experts(on(logits), {on(indices), on(weights)}, normalizes); });
}

INSTANTIATE_TEST_SUITE_P(EveryDtype, CudaDecoder, list_dtypes());

}  // namespace
}  // namespace treadle::test
