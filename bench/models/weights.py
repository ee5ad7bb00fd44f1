"""Published model configurations, and one set of random weights that every implementation runs."""

import copy
from dataclasses import dataclass

import torch
from torch import Tensor
from transformers import AutoModelForCausalLM, GptOssConfig, LlamaConfig, PreTrainedConfig, PreTrainedModel
from transformers.initialization import no_init_weights

from bench.experts import GPT_OSS_20B, ExpertShape, RandomExperts, make_random_weight

#: The embedding value that selects an expert, in standard deviations of the other embedding values.
ROUTING_SIGNAL = 12.0


@dataclass(frozen=True)
class ModelShape:
    """gpt-oss if it has `experts`, else SmolLM2-135M."""

    name: str
    layer_count: int
    vocab_size: int
    experts: ExpertShape | None = None
    prompt_length: int = 2048
    #: The number of decoding steps in one timed call.
    step_count: int = 16

    def make_config(self) -> PreTrainedConfig:
        sizes = {"num_hidden_layers": self.layer_count, "vocab_size": self.vocab_size}
        if self.experts is None:
            return LlamaConfig(
                **sizes,
                hidden_size=576,
                intermediate_size=1536,
                num_attention_heads=9,
                num_key_value_heads=3,
                max_position_embeddings=8192,
                rms_norm_eps=1e-5,
                tie_word_embeddings=True,
                rope_parameters={"rope_type": "default", "rope_theta": 100000.0},
            )
        config = GptOssConfig(
            **sizes,
            hidden_size=self.experts.hidden_size,
            intermediate_size=self.experts.intermediate_size,
            num_local_experts=self.experts.expert_count,
            num_experts_per_tok=self.experts.slot_count,
        )
        config.rope_parameters["truncate"] = True  # llama.cpp always rounds the bounds of YaRN's ramp.
        return config


GPT_OSS = ModelShape("gpt-oss", 2, 4096, GPT_OSS_20B)
SMOLLM2 = ModelShape("SmolLM2-135M", 30, 49152)


class RandomModel:
    """bf16 weights, MXFP4 experts, and the tokens of a prompt and its continuation."""

    def __init__(self, shape: ModelShape) -> None:
        self.shape, self.config = shape, shape.make_config()
        with torch.device("meta"):
            parameters = AutoModelForCausalLM.from_config(copy.deepcopy(self.config)).named_parameters()
        #: Every parameter but those of the experts, by its name in transformers.
        self.dense_weights = {
            name: make_random_weight(*parameter.shape).add_(int("norm" in name))
            for name, parameter in parameters
            if ".experts." not in name
        }
        self.experts = [
            RandomExperts(shape.experts, "mxfp4") for _ in range(shape.layer_count if shape.experts else 0)
        ]
        if shape.experts:
            self._embed_routing(shape.experts)
        # The first token of the continuation is an untimed warm-up step.
        tokens = torch.randint(shape.vocab_size, (shape.prompt_length + 1 + shape.step_count,))
        self.prompt, self.continuation = tokens.tensor_split([shape.prompt_length])
        self._parameters: dict[torch.dtype, dict[str, Tensor]] = {}

    def _embed_routing(self, experts: ExpertShape) -> None:
        """Assigns uniformly random experts to each token ID and layer, by a margin that rounding cannot flip.

        Each layer's router reads its own `expert_count` channels of the embedding. With a random router, near
        ties would resolve differently in each implementation, and their logits could not be compared.
        """
        embedding = self.dense_weights["model.embed_tokens.weight"].normal_()
        for layer in range(self.shape.layer_count):
            channels = slice(layer * experts.expert_count, (layer + 1) * experts.expert_count)
            selected = torch.rand(len(embedding), experts.expert_count).topk(experts.slot_count).indices
            embedding[:, channels].zero_().scatter_(1, selected, ROUTING_SIGNAL)
            router = self.dense_weights[f"model.layers.{layer}.mlp.router.weight"].div_(32)
            router[:, channels].diagonal().fill_(0.25)

    def _convert_parameters(self, dtype: torch.dtype) -> dict[str, Tensor]:
        parameters = dict(self.dense_weights)
        for layer, experts in enumerate(self.experts):
            projections = zip(
                ("gate_up", "down"), experts.stack_weights(dtype), experts.get_fused_biases(), strict=True
            )
            for name, weight, bias in projections:
                # Without bf16 instructions, PyTorch's GEMM is 10 times as fast on this transposed view.
                parameters[f"model.layers.{layer}.mlp.experts.{name}_proj"] = weight.mT
                parameters[f"model.layers.{layer}.mlp.experts.{name}_proj_bias"] = bias
        parameters.setdefault("lm_head.weight", parameters["model.embed_tokens.weight"])
        return {name: parameter.to(dtype) for name, parameter in parameters.items()}

    def make_stock_model(self, dtype: torch.dtype) -> PreTrainedModel:
        """Returns the model with dequantized experts. All models of one `dtype` share their weights."""
        if dtype not in self._parameters:
            self._parameters[dtype] = self._convert_parameters(dtype)
        with no_init_weights():
            model = AutoModelForCausalLM.from_config(copy.deepcopy(self.config), dtype=dtype)
        model.load_state_dict(self._parameters[dtype], assign=True)
        model.tie_weights()
        return model.eval().requires_grad_(False)
