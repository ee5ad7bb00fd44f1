"""Whole models in transformers, with `treadle.transformers.register()` and without it."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor
from transformers import (
    AttentionInterface,
    AutoModelForCausalLM,
    DynamicCache,
    GptOssConfig,
    LlamaConfig,
    PreTrainedModel,
)
from transformers.masking_utils import create_causal_mask

import treadle.transformers
from bench.case import Case, Implementation, MemoryCase, Row, Run
from bench.targets import TREADLE, make_compute_bound_target, require_speedup

treadle.transformers.register()

DEFAULTS = "transformers' defaults"
SDPA = "transformers' sdpa"
#: (attention, experts) implementation by name. gpt-oss does not support sdpa, so its CPU default is eager.
IMPLEMENTATIONS = {TREADLE: ("treadle", "treadle"), DEFAULTS: ("eager", "auto"), SDPA: ("sdpa", "auto")}
#: Whole bf16 models round after every layer, and eager attention also rounds its scores.
TOLERANCE = 2.5e-2
CACHED_TOKENS = 128
PROMPT_TOKENS = 2048
SMOLLM2_LAYERS = 30
SMOLLM2_VOCABULARY = 49152


def set_implementation(model: PreTrainedModel, name: str) -> None:
    model.config._attn_implementation, model.config._experts_implementation = IMPLEMENTATIONS[name]


@contextmanager
def use_implementation(model: PreTrainedModel, name: str) -> Iterator[None]:
    set_implementation(model, name)
    yield


@dataclass(frozen=True)
class GptOss:
    """Two layers of gpt-oss-20b, one sliding and one full. Layers and vocabulary are reduced to 1/12."""

    width: int
    tokens: int = PROMPT_TOKENS

    def make_model(self) -> PreTrainedModel:
        config = GptOssConfig(
            num_hidden_layers=2,
            hidden_size=self.width,
            intermediate_size=self.width,
            num_local_experts=32,
            vocab_size=16384,
        )
        model = AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16)
        for layer in model.model.layers:
            torch.nn.init.normal_(layer.self_attn.sinks)
            layer.mlp.router.register_forward_hook(
                partial(override_routing, torch.rand(self.tokens, 32).topk(4).indices)
            )
        return model

    def make_input_ids(self) -> Tensor:
        return torch.randint(16384, (1, self.tokens))


def override_routing(
    experts: Tensor, router: Any, inputs: Any, outputs: tuple[Tensor, ...]
) -> tuple[Tensor, ...]:
    """Routes to the fixed `experts`. Otherwise rounding would change the routing between implementations."""
    logits = outputs[0]
    selected = experts[: len(logits)]
    return logits, logits.gather(1, selected).softmax(-1), selected


@torch.no_grad()
def run_prefill(model: PreTrainedModel, input_ids: Tensor) -> Tensor:
    return model(input_ids, logits_to_keep=1).logits


def run_training_step(model: PreTrainedModel, input_ids: Tensor) -> tuple[Tensor, Tensor]:
    """Runs forward and backward. Returns the loss and the embedding gradient, which depends on all layers."""
    loss = model(input_ids, labels=input_ids, use_cache=False).loss
    loss.backward()
    gradient = model.get_input_embeddings().weight.grad
    model.zero_grad()
    return loss.detach(), gradient


Step = Callable[[PreTrainedModel, Tensor], Any]


def make_speed_case(shape: GptOss, step: Step) -> Case:
    model = shape.make_model()
    run = partial(step, model, shape.make_input_ids())
    return Case(
        treadle=Implementation.from_callable(
            TREADLE, run, context=partial(use_implementation, model, TREADLE)
        ),
        baselines=[
            Implementation.from_callable(DEFAULTS, run, context=partial(use_implementation, model, DEFAULTS))
        ],
        tolerance=TOLERANCE,
        target=make_compute_bound_target(3, DEFAULTS),
    )


def prepare_step(shape: GptOss, step: Step, name: str) -> Run:
    """Returns the step to measure, after a warm-up call that loads the code and starts the threads."""
    model, input_ids = shape.make_model(), shape.make_input_ids()
    set_implementation(model, name)
    run_prefill(model, input_ids[:, :8])
    return partial(step, model, input_ids)


def make_memory_case(shape: GptOss, step: Step) -> MemoryCase:
    prepare = partial(prepare_step, shape, step)
    return MemoryCase(partial(prepare, TREADLE), {DEFAULTS: partial(prepare, DEFAULTS)}, shape.tokens)


def make_llama(**sizes: int) -> PreTrainedModel:
    config = LlamaConfig(**{"intermediate_size": 1536, "vocab_size": 1024, **sizes})
    return AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16).eval()


def make_smollm2(layer_count: int, vocab_size: int = SMOLLM2_VOCABULARY) -> PreTrainedModel:
    """Returns `layer_count` layers at the published widths of SmolLM2-135M."""
    widths = {"hidden_size": 576, "num_attention_heads": 9, "num_key_value_heads": 3}
    return make_llama(num_hidden_layers=layer_count, vocab_size=vocab_size, **widths)


def make_sdpa_comparison(model: PreTrainedModel, prepare: Callable[[str], Run], **options: Any) -> Case:
    treadle_implementation, baseline = (
        Implementation(name, partial(prepare, name), context=partial(use_implementation, model, name))
        for name in (TREADLE, SDPA)
    )
    return Case(
        treadle=treadle_implementation, baselines=[baseline], target=require_speedup(1, SDPA), **options
    )


def make_left_padding_mask(batch: int) -> Tensor:
    return (torch.arange(CACHED_TOKENS) >= 8 * torch.arange(batch)[:, None]).long()


def make_layer_decode_case(batch: int) -> Case:
    """Times only the attention function of a layer, with the mask that its model would pass."""
    model = make_llama(num_hidden_layers=1, hidden_size=4096, num_attention_heads=32, num_key_value_heads=8)
    layer, dim = model.model.layers[0].self_attn, model.config.head_dim
    query = torch.randn(batch, 1, 32, dim, dtype=torch.bfloat16).transpose(1, 2)
    key, value = torch.randn(2, batch, 8, CACHED_TOKENS, dim, dtype=torch.bfloat16)
    cache = DynamicCache(config=model.config)
    cache.update(key[:, :, :-1], value[:, :, :-1], 0)

    def prepare(name: str) -> Run:
        set_implementation(model, name)
        mask = create_causal_mask(
            model.config, query.new_empty(batch, 1, 0), make_left_padding_mask(batch), cache
        )
        attend = AttentionInterface()[model.config._attn_implementation]
        return lambda: attend(layer, query, key, value, mask, dropout=0.0, scaling=layer.scaling)[0]

    return make_sdpa_comparison(model, prepare)


def make_model_decode_case(model: PreTrainedModel, mask: Tensor) -> Case:
    """Times the decode step of the last token of the (batch, tokens) padding `mask`."""
    input_ids = torch.randint(model.config.vocab_size, mask.shape)
    cache = DynamicCache(config=model.config)
    with torch.no_grad():
        model(input_ids[:, :-1], attention_mask=mask[:, :-1], cache=cache, logits_to_keep=1)

    @torch.no_grad()
    def run_step() -> Tensor:
        logits = model(input_ids[:, -1:], attention_mask=mask, cache=cache).logits
        cache.crop(-1)
        return logits

    return make_sdpa_comparison(model, lambda name: run_step, tolerance=TOLERANCE)


def make_short_decode_case(batch: int) -> Case:
    """With four layers, a small vocabulary and a short KV cache, Python overhead is significant."""
    return make_model_decode_case(make_smollm2(4, vocab_size=1024), make_left_padding_mask(batch))


def make_smollm2_prefill_case(layer_count: int) -> Case:
    model = make_smollm2(layer_count)
    run = partial(run_prefill, model, torch.randint(SMOLLM2_VOCABULARY, (1, PROMPT_TOKENS)))
    return make_sdpa_comparison(model, lambda name: run, tolerance=TOLERANCE)


def make_smollm2_decode_case(layer_count: int) -> Case:
    return make_model_decode_case(make_smollm2(layer_count), torch.ones(1, PROMPT_TOKENS, dtype=torch.long))


def make_rows() -> Iterator[Row]:
    """bf16 models with random weights in transformers. Dense projections run in PyTorch. SmolLM2-135M has its
    published widths, and 30 layers is its full depth. gpt-oss has 2 layers, 64/8 heads and 32 experts. Its
    published width is 2880: width 1024 makes attention dominant and overstates a real model's speed-up."""
    for layer_count in (4, SMOLLM2_LAYERS):
        for phase, make_case in (
            ("prefill", make_smollm2_prefill_case),
            ("decode", make_smollm2_decode_case),
        ):
            name = f"SmolLM2-135M {phase}, {layer_count} layers, {PROMPT_TOKENS} tokens"
            yield Row(name, partial(make_case, layer_count), large=layer_count == SMOLLM2_LAYERS)
    reduced_shape, published_shape = GptOss(width=1024), GptOss(width=2880)
    for name, step in (("prefill", run_prefill), ("training step", run_training_step)):
        yield Row(f"gpt-oss {name}, width 1024, 2048 tokens", partial(make_speed_case, reduced_shape, step))
        yield Row(
            f"gpt-oss {name}, width 1024, 2048 tokens, memory", partial(make_memory_case, reduced_shape, step)
        )
    yield Row(
        "gpt-oss prefill, width 2880, 2048 tokens",
        partial(make_speed_case, published_shape, run_prefill),
        large=True,
    )
    for name, batch in (("1 sequence", 1), ("4 padded sequences", 4)):
        yield Row(
            f"decode, attention function, 32/8 heads, 128 tokens, {name}",
            partial(make_layer_decode_case, batch),
        )
        yield Row(f"decode, 4-layer Llama, 128 tokens, {name}", partial(make_short_decode_case, batch))
