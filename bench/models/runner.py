"""Prefill and decode of a model in transformers."""

import copy
import ctypes
from collections.abc import Iterator
from contextlib import contextmanager

import torch
from torch import Tensor
from transformers import DynamicCache, PreTrainedModel

from bench.models.weights import RandomModel
from bench.peers.libllama import WARMUP_TOKENS
from bench.resident_set import get_peak_rss, reset_peak_rss


class ModelRunner:
    """If `cache_source` is given, decode starts from its KV cache, which saves `model` a prefill."""

    def __init__(
        self, model: PreTrainedModel, source: RandomModel, cache_source: "ModelRunner | None" = None
    ) -> None:
        self.model, self._cache_source = model, cache_source
        self._prompt, self._steps = source.prompt[None], source.continuation.view(-1, 1, 1).unbind()
        self._prompt_cache: DynamicCache | None = None
        self._prefill_bytes: int | None = None
        self._run_forward(self._prompt[:, :WARMUP_TOKENS], DynamicCache(config=model.config))

    @torch.inference_mode()
    def _run_forward(self, input_ids: Tensor, cache: DynamicCache) -> Tensor:
        return self.model(input_ids, cache=cache, logits_to_keep=1).logits[0, 0]

    def run_prefill(self) -> Tensor:
        self._prompt_cache = DynamicCache(config=self.model.config)
        return self._run_forward(self._prompt, self._prompt_cache)

    @torch.inference_mode()
    def _copy_prompt_cache(self) -> DynamicCache:
        if self._cache_source:
            cache = self._cache_source._copy_prompt_cache()
            for layer in cache.layers:
                layer.keys, layer.values = layer.keys.to(self.model.dtype), layer.values.to(self.model.dtype)
            return cache
        if self._prompt_cache is None:
            self.run_prefill()
        return copy.deepcopy(self._prompt_cache)

    def rewind_cache(self) -> None:
        """Restores the KV cache of the prompt, and decodes one token to wake the threads."""
        self._cache = self._copy_prompt_cache()
        self._run_forward(self._steps[0], self._cache)

    def run_decode(self) -> Tensor:
        for input_ids in self._steps[1:]:
            logits = self._run_forward(input_ids, self._cache)
        return logits

    @contextmanager
    def track_memory(self) -> Iterator[None]:
        """Records the peak growth of the RSS in the first prefill."""
        if self._prefill_bytes is not None:
            yield
            return
        ctypes.CDLL(None).malloc_trim(0)  # Otherwise the prefill reuses freed pages that are still resident.
        before = reset_peak_rss()
        yield
        self._prefill_bytes = get_peak_rss() - before

    def get_weight_bytes(self) -> int:
        """Returns the size of the weights. Tied ones count once."""
        return sum({tensor.data_ptr(): tensor.nbytes for tensor in self.model.state_dict().values()}.values())

    def get_peak_bytes(self) -> int:
        return self.get_weight_bytes() + self._prefill_bytes
