"""The registered attention, mask and experts functions, called directly as a model would call them."""

import types

import pytest
import torch
from transformers import AttentionInterface, AttentionMaskInterface, AutoConfig, AutoModel, LlamaModel
from transformers import masking_utils as stock
from transformers.integrations.moe import ExpertsInterface, use_experts_implementation

from transformers_compat.model_pairs import assert_matches, make_model_pair, make_token_inputs, record_calls

attend = AttentionInterface()["treadle"]
create_mask = AttentionMaskInterface()["treadle"]

POSITIONS = torch.tensor([[0, 1, 2, 3, 4, 5, 6, 0, 0, 1, 2, 3], [4, 5, 6, 7, 8, 0, 1, 2, 3, 4, 5, 6]])
CHUNKED_MASK_FUNCTION = stock.chunked_causal_mask_function(3, torch.tensor([0, 2]))


def make_packed_mask_function(function):
    documents = stock.packed_sequence_mask_function(stock.find_packed_sequence_indices(POSITIONS))
    return stock.and_masks(stock.remap_positions_for_packed_sequence(function, POSITIONS), documents)


STRUCTURED_MASKS = {
    "causal": stock.causal_mask_function,
    "bidirectional": stock.bidirectional_mask_function,
    "window": stock.sliding_window_causal_mask_function(3),
    "window of one": stock.sliding_window_causal_mask_function(1),
    "two-sided window": stock.sliding_window_bidirectional_mask_function(2),
    "open window": stock.sliding_window_overlay(3),
    "chunks": CHUNKED_MASK_FUNCTION,
    "packed": make_packed_mask_function(stock.causal_mask_function),
    "packed chunks": make_packed_mask_function(CHUNKED_MASK_FUNCTION),
    "packed two-sided window": make_packed_mask_function(stock.sliding_window_bidirectional_mask_function(2)),
}
UNSTRUCTURED_MASKS = {
    "union": stock.or_masks(stock.causal_mask_function, stock.blockwise_overlay(POSITIONS // 4 - 1)),
    "custom": stock.and_masks(stock.causal_mask_function, lambda b, h, q, k: (q - k) % 2 == 0),
    "interleaved documents": stock.packed_sequence_mask_function(POSITIONS % 2),
    "bare positions": stock.remap_positions_for_packed_sequence(stock.causal_mask_function, POSITIONS),
}
# (query_count, key_count, q_offset, kv_offset)
LENGTHS_AND_OFFSETS = [
    (12, 12, 0, 0),
    (1, 12, 11, 0),
    (3, 12, 4, 0),
    (3, 6, 9, 6),
    (2, 8, 5, 3),
    (7, 4, 0, 0),
    (2, 3, 0, 5),
]


def make_qkv(query_count, key_count):
    torch.manual_seed(0)
    return torch.randn(2, 4, query_count, 8), torch.randn(2, 4, key_count, 8), torch.randn(2, 4, key_count, 8)


def attend_with_mask(q, k, v, mask):
    return torch.nn.functional.scaled_dot_product_attention(q, k, v, mask).transpose(1, 2)


@pytest.mark.parametrize("padded", [False, True])
@pytest.mark.parametrize("name", [*STRUCTURED_MASKS, *UNSTRUCTURED_MASKS])
def test_mask_functions_match_sdpa_mask(name, padded, monkeypatch):
    calls = record_calls(monkeypatch, "attention")
    # The padding mask has 11 positions, fewer than the 12 keys of a static cache.
    padding = torch.arange(22).view(2, 11) % 5 != 3 if padded else None
    for query_count, key_count, q_offset, kv_offset in LENGTHS_AND_OFFSETS:
        arguments = (
            2,
            query_count,
            key_count,
            q_offset,
            kv_offset,
            {**STRUCTURED_MASKS, **UNSTRUCTURED_MASKS}[name],
            padding,
        )
        visible = stock.sdpa_mask(*arguments, allow_is_causal_skip=False)
        q, k, v = make_qkv(query_count, key_count)
        out, _ = attend(None, q, k, v, create_mask(*arguments))
        rows = ... if name in STRUCTURED_MASKS else visible.any(-1)[:, 0]
        torch.testing.assert_close(out[rows], attend_with_mask(q, k, v, visible)[rows])
        assert torch.equal(create_mask(*arguments) == 0, visible)
    assert all(("bias" in call) == (name in UNSTRUCTURED_MASKS) for call in calls)


@pytest.mark.parametrize("name", ["causal", "union", "custom"])
def test_offsets_separate_documents_under_any_mask_function(name):
    arguments = (2, 12, 12, 0, 0, {**STRUCTURED_MASKS, **UNSTRUCTURED_MASKS}[name])
    offsets, documents = torch.tensor([0, 5, 12, 24]), torch.tensor([[0] * 5 + [1] * 7, [2] * 12])
    visible = stock.sdpa_mask(*arguments, allow_is_causal_skip=False)
    visible = visible & (documents[:, None, :, None] == documents[:, None, None, :])
    q, k, v = make_qkv(12, 12)
    out, _ = attend(None, q, k, v, create_mask(*arguments), cu_seq_lens_q=offsets, cu_seq_lens_k=offsets)
    torch.testing.assert_close(out, attend_with_mask(q, k, v, visible))


def test_unwritten_cache_slots_are_never_read():
    q, k, v = make_qkv(2, 12)
    q_offset = torch.tensor(3)
    mask = create_mask(2, 2, 12, q_offset=q_offset)
    q_offset += 2
    k[:, :, 5:] = v[:, :, 5:] = torch.nan
    expected = attend_with_mask(q, k[:, :, :5], v[:, :, :5], torch.ones(2, 5).tril(3).bool())
    torch.testing.assert_close(attend(None, q, k, v, mask)[0], expected)


def test_unread_mask_is_not_materialized(monkeypatch):
    calls = record_calls(monkeypatch, "attention")
    mask = create_mask(2, 6, 6).contiguous().detach().to("cpu")
    assert (mask.shape, mask.dim(), mask.dtype) == ((2, 1, 6, 6), 4, torch.float32)
    attend(None, *make_qkv(6, 6), mask)
    assert calls[0]["causal"]
    assert torch.equal(mask.to(torch.float64), stock.eager_mask(2, 6, 6).double())


def test_in_place_mask_edit_takes_effect():
    q, k, v = make_qkv(6, 6)
    mask, expected = create_mask(2, 6, 6), stock.eager_mask(2, 6, 6)
    for edited in (mask, expected):
        edited[:, :, :2, :2] = 0
    torch.testing.assert_close(attend(None, q, k, v, mask)[0], attend_with_mask(q, k, v, expected))


@pytest.mark.parametrize("offsets", [None, (0, 4, 6, 12)])
@pytest.mark.parametrize("window", [None, 3])
@pytest.mark.parametrize(
    ("module_is_causal", "argument_is_causal"), [(True, None), (False, None), (True, False), (False, True)]
)
@pytest.mark.parametrize("biased", [False, True])
def test_options_define_the_mask_when_none_is_passed(
    module_is_causal, argument_is_causal, window, offsets, biased
):
    q, k, v = make_qkv(6, 6)
    distances = torch.arange(6)[:, None] - torch.arange(6)
    causal = module_is_causal if argument_is_causal is None else argument_is_causal
    visible = (distances.abs() < (window if window and (causal or offsets) else 6)).expand(2, 1, 6, 6)
    if causal:
        visible = visible & (distances >= 0)
    options = {"is_causal": argument_is_causal, "sliding_window": window}
    if offsets is not None:
        options["cu_seq_lens_q"] = options["cu_seq_lens_k"] = torch.tensor(offsets, dtype=torch.int32)
        documents = torch.tensor([[0, 0, 0, 0, 1, 1], [2] * 6])
        visible = visible & (documents[:, None, :, None] == documents[:, None, None, :])
    bias = torch.randn(1, 4, 6, 6) if biased else None
    out, _ = attend(
        types.SimpleNamespace(is_causal=module_is_causal), q, k, v, None, position_bias=bias, **options
    )
    torch.testing.assert_close(
        out, attend_with_mask(q, k, v, torch.where(visible, bias if biased else 0.0, -torch.inf))
    )


def make_experts_module(has_gate, has_bias, is_transposed, has_post_expert_norm):
    class Experts(torch.nn.Module):
        num_experts = 4
        act_fn = staticmethod(torch.tanh)

        def __init__(self, config):
            super().__init__()
            for name, shape in (
                ("gate_up_proj", (8, 24)) if has_gate else ("up_proj", (8, 12)),
                ("down_proj", (12, 8)),
            ):
                setattr(
                    self, name, torch.nn.Parameter(torch.randn(4, *(shape if is_transposed else shape[::-1])))
                )
                if has_bias:
                    setattr(self, f"{name}_bias", torch.nn.Parameter(torch.randn(4, shape[1])))

        def _apply_gate(self, rows):
            return rows[..., 1::2].sigmoid() * rows[..., ::2]

        def _apply_post_expert_norm(self, rows, experts):
            return rows * (experts[..., None] + 1)

        def project(self, name, expert, row):
            weight = getattr(self, name)[expert]
            return row @ (weight if is_transposed else weight.T) + (
                getattr(self, f"{name}_bias")[expert] if has_bias else 0
            )

        def apply_expert(self, expert, row):
            if has_gate:
                row = self._apply_gate(self.project("gate_up_proj", expert, row))
            else:
                row = self.act_fn(self.project("up_proj", expert, row))
            row = self.project("down_proj", expert, row)
            return self._apply_post_expert_norm(row, expert) if has_post_expert_norm else row

        def forward(self, rows, indices, weights):
            out = torch.zeros_like(rows)
            for token, slot in (indices < self.num_experts).nonzero():
                out[token] += weights[token, slot] * self.apply_expert(indices[token, slot], rows[token])
            return out

    flags = {"has_gate": has_gate, "has_bias": has_bias, "is_transposed": is_transposed}
    torch.manual_seed(0)
    decorated = use_experts_implementation(Experts, has_post_expert_norm=has_post_expert_norm, **flags)
    return decorated(types.SimpleNamespace(_experts_implementation="eager"))


@pytest.mark.parametrize("has_post_expert_norm", [False, True])
@pytest.mark.parametrize("is_transposed", [False, True])
@pytest.mark.parametrize("has_bias", [False, True])
@pytest.mark.parametrize("has_gate", [False, True])
def test_experts_match_eager(has_gate, has_bias, is_transposed, has_post_expert_norm):
    module = make_experts_module(has_gate, has_bias, is_transposed, has_post_expert_norm)
    # Expert 2 receives no token. Experts 4 and 9 are on other ranks.
    indices = torch.tensor([[0, 3], [4, 1], [9, 4], [3, 1], [1, 0]])
    rows, weights = torch.randn(5, 8, requires_grad=True), torch.rand(5, 2, requires_grad=True)
    results = []
    for module.config._experts_implementation in ("treadle", "eager"):
        out = module(rows, indices, weights)
        results.append((out, *torch.autograd.grad(out.square().sum(), (rows, weights, *module.parameters()))))
    for actual, expected in zip(*results, strict=True):
        assert_matches(actual, expected)


@pytest.mark.parametrize("token_count", [0, 3])
def test_experts_return_zero_without_routed_tokens(token_count):
    module = make_experts_module(True, True, True, False)
    out = ExpertsInterface()["treadle"](
        module, torch.ones(token_count, 8), torch.full((token_count, 2), 4), torch.ones(token_count, 2)
    )
    assert torch.equal(out, torch.zeros(token_count, 8))


def test_negative_expert_index_is_rejected():
    module = make_experts_module(True, True, True, False)
    with pytest.raises(ValueError, match="sizes"):
        ExpertsInterface()["treadle"](module, torch.ones(1, 8), torch.tensor([[-1, 2]]), torch.ones(1, 2))


@pytest.mark.parametrize("name", ["mpt", "gpt_neo", "deberta-v2"])
def test_model_with_its_own_attention_is_rejected(name):
    with torch.device("meta"), pytest.raises(ValueError, match="computes attention itself"):
        AutoModel.from_config(AutoConfig.for_model(name), attn_implementation="treadle")


def test_subclass_without_source_is_supported():
    subclass = type("Mine", (LlamaModel,), {"__module__": "a notebook"})
    assert subclass(make_model_pair("llama")[1].config).config._attn_implementation == "treadle"


@pytest.mark.parametrize("name", ["llama", "bloom"])
def test_output_attentions_is_rejected(name):
    with pytest.raises(ValueError, match="output_attentions must be False"):
        make_model_pair(name)[1](**make_token_inputs(), output_attentions=True)


@pytest.mark.parametrize("name", ["gpt_oss", "bloom"])
def test_set_attn_implementation_switches_a_loaded_model(name, monkeypatch):
    model, _ = make_model_pair(name)
    calls = record_calls(monkeypatch, "attention")
    expected = model(**make_token_inputs()).logits
    assert not calls
    model.set_attn_implementation("treadle")
    assert_matches(model(**make_token_inputs()).logits, expected)
    model.set_attn_implementation("eager")
    assert torch.equal(model(**make_token_inputs()).logits, expected)
    assert len(calls) == 2


def test_from_pretrained_selects_attention_and_experts(tmp_path, monkeypatch):
    eager, _ = make_model_pair("gpt_oss")
    eager.save_pretrained(tmp_path)
    model = type(eager).from_pretrained(
        tmp_path, attn_implementation="treadle", experts_implementation="treadle"
    )
    attention_calls = record_calls(monkeypatch, "attention")
    moe_calls = record_calls(monkeypatch, "apply_moe")
    assert_matches(model(**make_token_inputs()).logits, eager(**make_token_inputs()).logits)
    assert (len(attention_calls), len(moe_calls)) == (2, 2)
