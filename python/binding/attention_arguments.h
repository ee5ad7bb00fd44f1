// Converts Python's AttentionArguments tuple (treadle/_attention_arguments.py) to the C++ option structs.
#pragma once

#include <type_traits>

#include "binding.h"
#include "treadle/attention.h"

namespace treadle::binding {

struct AttentionArguments {
  Tensor q;
  Tensor k;
  Tensor v;
  BlockSelection selection;
  AttentionOptions options;

  // Calls `visit(python_name, member)` for each field of the tuple, in order. Importing the Python package
  // fails unless it has the same names in the same order.
  void visit_fields(auto visit) {
    visit("q", q);
    visit("k", k);
    visit("v", v);
    visit("sinks", options.sinks);
    visit("bias", options.bias);
    visit("alibi_slopes", options.alibi_slopes);
    visit("key_mask", options.key_mask);
    visit("key_range", options.key_range);
    visit("cu_seqlens_q", options.cu_seqlens_q);
    visit("cu_seqlens_k", options.cu_seqlens_k);
    visit("seqused_q", options.seqused_q);
    visit("seqused_k", options.seqused_k);
    visit("block_table", options.block_table);
    visit("block_indices", selection.block_indices);
    visit("seed", options.dropout_seed_offset);
    visit("k_scales", options.k_scales);
    visit("v_scales", options.v_scales);
    visit("scale", options.scale);
    visit("causal", options.causal);
    visit("window_left", options.window_left);
    visit("window_right", options.window_right);
    visit("query_offset", options.query_offset);
    visit("softcap", options.softcap);
    visit("dropout_p", options.dropout_p);
    visit("block_size", selection.block_size);
  }
};

}  // namespace treadle::binding

template <>
struct nanobind::detail::type_caster<treadle::binding::AttentionArguments> {
  NB_TYPE_CASTER(treadle::binding::AttentionArguments, const_name("tuple[torch.Tensor | float | None, ...]"))

  bool from_python(handle object, uint32_t flags, cleanup_list* cleanup) noexcept {
    if (!isinstance<nanobind::tuple>(object)) return false;
    const auto fields = borrow<nanobind::tuple>(object);
    const size_t field_count = fields.size();
    size_t index = 0;
    bool is_valid = true;
    value.visit_fields([&]<typename Member>(const char* /*name*/, Member& member) {
      is_valid = is_valid && index < field_count && convert_field(fields[index], member, flags, cleanup);
      ++index;
    });
    return is_valid && index == field_count;
  }

 private:
  template <typename Member>
  static bool convert_field(handle field, Member& member, uint32_t flags, cleanup_list* cleanup) noexcept {
    if constexpr (std::is_same_v<Member, treadle::Tensor>) {
      return field.is_none() || treadle::binding::borrow_tensor_view(field, member);
    } else {
      make_caster<Member> caster;
      if (!caster.from_python(field, flags, cleanup)) return false;
      member = caster.value;
      return true;
    }
  }
};
