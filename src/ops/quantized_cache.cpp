#include "ops/quantized_cache.h"

namespace treadle {

TokenView validate_cache_scales(const Check& check, NamedTensor cache, NamedTensor scales) {
  check.require_dtype(cache, {DType::kInt8, DType::kFloat8E4M3});
  check.require_true(cache.tensor.rank >= 3, "{} must have 3 or 4 axes, but has shape {}", cache.name,
                     Shape(cache.tensor));
  check.require_head_dim(cache);
  check.require_tensor(scales, DType::kFloat32, Shape(cache.tensor).replace_size(-1, 1));
  return TokenView(scales.tensor);
}

bool validate_quantized_pair(const Check& check, NamedTensor k, const Tensor& k_scales, NamedTensor v,
                             const Tensor& v_scales) {
  if (static_cast<bool>(k_scales) != static_cast<bool>(v_scales)) {
    check.throw_error<DTypeError>("{} and {} must both be quantized or both be float, but only {} has scales",
                                  k.name, v.name, k_scales ? k.name : v.name);
  }
  return static_cast<bool>(k_scales);
}

}  // namespace treadle
