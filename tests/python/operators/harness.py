"""An operator call as data, which can be run by Treadle or by the reference in any dtype, and compared."""

from dataclasses import dataclass
from functools import cached_property
from operator import attrgetter

import torch
from torch.utils._pytree import tree_leaves, tree_structure, tree_unflatten

import support
import treadle
from treadle import reference

NONDIFFERENTIABLE_ARGUMENTS = {"alibi_slopes", "cos", "sin"}
WRITTEN_ARGUMENTS = {"k_cache", "v_cache", "cache_cmp", "out"}
BLOCK_TABLE_ARGUMENTS = {"block_table", "block_tables"}


def randn(*shape, dtype=torch.float32):
    return torch.randn(shape).to(dtype)


def make_int32(values):
    return torch.tensor(values, dtype=torch.int32)


@dataclass
class Evaluation:
    results: list[torch.Tensor]
    gradients: dict[str, torch.Tensor]

    def assert_same_bits(self, other, description="call"):
        for index, (actual, expected) in enumerate(zip(self.results, other.results, strict=True)):
            support.assert_same_bits(actual, expected, f"{description}: result {index}")
        assert self.gradients.keys() == other.gradients.keys()
        for name, gradient in self.gradients.items():
            support.assert_same_bits(gradient, other.gradients[name], f"{description}: gradient of {name}")


class Call:
    """An operator's dotted name relative to `treadle`, and its keyword arguments."""

    def __init__(self, name, **arguments):
        self.name, self.arguments = name, arguments

    def __getitem__(self, argument):
        return self.arguments[argument]

    def replace(self, **changes):
        return Call(self.name, **self.arguments | changes)

    def get_function(self, library=treadle):
        return attrgetter(self.name)(library)

    def map(self, transform):
        """Returns a copy with each tensor replaced by `transform(label, tensor)`.

        A label is the argument's name, with an index inside a tuple or list: `q`, `local[0]`. The two
        tensors of a `QuantizedTensor` are `weight` and `weight.scales`.
        """

        def visit(label, value):
            if isinstance(value, tuple | list):
                return type(value)(visit(f"{label}[{i}]", element) for i, element in enumerate(value))
            if isinstance(value, treadle.QuantizedTensor):  # bypasses the constructor's validation
                leaves = [transform(label, value.data), transform(f"{label}.scales", value.scales)]
                return tree_unflatten(leaves, tree_structure(value))
            return transform(label, value) if isinstance(value, torch.Tensor) else value

        return Call(self.name, **{name: visit(name, value) for name, value in self.arguments.items()})

    def to(self, dtype):
        call = self.map(lambda label, x: x.to(dtype) if label in self.float_labels else x)
        return call.replace(dtype=dtype) if "dtype" in self.arguments else call

    @cached_property
    def tensors(self):
        by_label = {}
        self.map(by_label.setdefault)
        return by_label

    @cached_property
    def float_labels(self):
        """Labels of the float tensors, other than the data and scales of a `QuantizedTensor`."""
        return [
            label
            for label, x in self.tensors.items()
            if x.is_floating_point() and x.element_size() > 1 and not label.endswith(".scales")
        ]

    @property
    def dtype(self):
        return self.arguments.get("dtype") or self.tensors[self.float_labels[0]].dtype

    @property
    def written_labels(self):
        """Labels of the tensors that the call writes in place."""
        return (
            ["x"]
            if self.arguments.get("inplace")
            else [name for name in self.tensors if name.removesuffix(".scales") in WRITTEN_ARGUMENTS]
        )

    @property
    def has_quantized_cache(self):
        is_cache_operator = self.name.endswith("attention") or "append" in self.name
        return is_cache_operator and any(label.endswith(".scales") for label in self.tensors)

    @property
    def differentiable_labels(self):
        """Labels of the tensors that receive a gradient."""
        if (
            self.written_labels
            or BLOCK_TABLE_ARGUMENTS & self.arguments.keys()
            or self.name in {"grouped_bias_add_grad", "quantize_tensor"}
            or self.has_quantized_cache
        ):
            return []
        return [label for label in self.float_labels if label not in NONDIFFERENTIABLE_ARGUMENTS]

    def with_requires_grad(self, labels=None):
        labels = self.differentiable_labels if labels is None else labels
        return self.map(lambda label, x: x.detach().requires_grad_(label in labels))

    def run(self, function=None):
        """Calls `function`, by default Treadle's operator, and returns its results as a list.

        If the call writes tensors in place, the results are copies of those, and the originals are restored.
        """
        originals = {label: self.tensors[label].clone() for label in self.written_labels}
        returned = (function or self.get_function())(**self.arguments)
        if not originals:
            return tree_leaves(returned)
        results = [self.tensors[label].clone() for label in originals]
        for label, original in originals.items():
            self.tensors[label].copy_(original)
        return results

    def evaluate(self, function=None, *, gradients=True, upstream=None, upstream_dtype=None):
        """Runs the forward pass and, if `gradients` is set, the backward pass. Returns an `Evaluation`.

        `upstream` holds the gradients of the output and of the lse, if there is one. By default they are
        drawn from a fixed seed and rounded to `upstream_dtype`.
        """
        if not gradients or not self.differentiable_labels:
            return Evaluation(self.run(function), {})
        call = self.with_requires_grad()
        results = call.run(function)
        leaves = {label: call.tensors[label] for label in self.differentiable_labels}
        roots = results if self.has_lse else results[:1]
        if upstream is None:
            generator = torch.Generator().manual_seed(1)
            upstream = [
                torch.randn(x.shape, generator=generator).to(upstream_dtype or self.dtype) for x in roots
            ]
        leaf_gradients = _compute_gradients(roots, upstream, list(leaves.values()))
        return Evaluation([x.detach() for x in results], dict(zip(leaves, leaf_gradients, strict=True)))

    @property
    def has_lse(self):
        return self.name == "merge_attention" or self.arguments.get("return_lse", False)


def _compute_gradients(roots, upstream, leaves):
    """Returns the gradient of each of `leaves`, which is zero if no root depends on the leaf."""
    differentiable_pairs = [
        (root, grad.to(root.dtype)) for root, grad in zip(roots, upstream, strict=True) if root.requires_grad
    ]
    if not differentiable_pairs:
        return [torch.zeros_like(leaf) for leaf in leaves]
    roots, upstream = zip(*differentiable_pairs, strict=True)
    return torch.autograd.grad(roots, leaves, upstream, materialize_grads=True)


class AccuracyChecker:
    """Checks evaluations of `call` against the accuracy rule in `support`.

    `reference_function`, by default the operator in `treadle.reference`, is evaluated lazily: `exact` in
    fp64, and `unfused` in the dtype of `call`.
    """

    def __init__(self, call, *, gradients=True, reference_function=None):
        self.call, self.gradients = call, gradients
        self.reference_function = reference_function or call.get_function(reference)

    @cached_property
    def exact(self):
        fp64_call = self.call.to(torch.float64)
        if "out_dtype" in fp64_call.arguments:
            fp64_call = fp64_call.replace(out_dtype=None)
        if fp64_call.name == "nsa.compressed_attention":
            fp64_call = fp64_call.replace(return_scores=True)
        return fp64_call.evaluate(
            self.reference_function, gradients=self.gradients, upstream_dtype=self.call.dtype
        )

    @cached_property
    def unfused(self):
        return self.call.evaluate(self.reference_function)

    def assert_accurate(self, evaluation, description):
        if self.call.name == "quantize_tensor" or (
            self.call.name == "append_kv" and self.call.has_quantized_cache
        ):
            evaluation.assert_same_bits(self.exact, description)
            return
        if self.call.name == "nsa.attention":
            self._set_block_indices(block_indices=evaluation.results[1])
        self._assert_results(evaluation.results, description)
        self._assert_gradients(evaluation.gradients, description)

    def _set_block_indices(self, block_indices):
        """Makes the reference use the returned `block_indices`, since near ties make top-k ambiguous."""
        current_indices = self.call.arguments.get("block_indices")
        if current_indices is None or not torch.equal(current_indices, block_indices):
            self.call = self.call.replace(block_indices=block_indices)
            vars(self).pop("exact", None)
            vars(self).pop("plain", None)

    def _assert_results(self, results, description):
        exact = self.exact.results
        assert results[0].dtype == (self.call.arguments.get("out_dtype") or self.call.dtype)
        rounds_probabilities = self.call.name.endswith("attention") and self.call.name != "merge_attention"
        rounds_intermediates = rounds_probabilities or self.call.name == "apply_moe"
        unfused = (lambda: self.unfused.results[0]) if rounds_intermediates else None
        support.assert_output_accurate(results[0], exact[0], f"{description}: output", unfused=unfused)
        if self.call.has_lse:
            support.assert_lse_accurate(results[1], exact[1], f"{description}: lse")
        elif self.call.name == "nsa.compressed_attention":
            _assert_valid_top_k(results[1], exact[1], exact[2], self.call["cfg"], description)
            if self.call.arguments.get("return_scores"):
                _assert_scores_accurate(results[2], exact[2], self.call.dtype, description)
        else:
            for actual, expected in zip(results[1:], exact[1:], strict=True):
                torch.testing.assert_close(actual.double(), expected.double(), rtol=0, atol=0, equal_nan=True)

    def _assert_gradients(self, gradients, description):
        scales = {label: support.compute_rms(exact) for label, exact in self.exact.gradients.items()}
        max_scale = max(scales.values(), default=0)
        for label, exact in self.exact.gradients.items():
            # A gradient that cancels to zero, like dQ with one key, is compared on the largest one's scale.
            is_exactly_zero = scales[label] < 1e-12 * max_scale
            support.assert_gradient_accurate(
                gradients[label],
                exact,
                lambda label=label: self.unfused.gradients[label],
                f"{description}: gradient of {label}",
                dtype=self.call.dtype,
                scale=max_scale if is_exactly_zero else None,
            )


def _assert_scores_accurate(actual, exact, dtype, description):
    assert (actual.dtype, actual.shape) == (torch.float32, exact.shape)
    if dtype == torch.float32:
        support.assert_output_accurate(actual, exact, f"{description}: scores")
    else:
        assert support.compute_rms(actual - exact) <= support.TOP_K_TOLERANCE * support.compute_rms(exact), (
            f"{description}: scores"
        )


def _assert_valid_top_k(actual, exact, scores, cfg, description):
    """Requires `actual` to equal `exact`, except for swaps of unforced blocks with nearly tied `scores`."""
    assert (actual.dtype, actual.shape) == (torch.int32, exact.shape)
    for row in map(tuple, (actual != exact).any(-1).nonzero().tolist()):
        actual_blocks = actual[row].tolist()
        expected_blocks = [block for block in exact[row].tolist() if block >= 0]
        error_message = f"{description}: block_indices{list(row)} is {actual_blocks}, not {expected_blocks}"
        selected, padding = actual_blocks[: len(expected_blocks)], actual_blocks[len(expected_blocks) :]
        assert selected == sorted(set(selected) - {-1}), error_message
        assert set(padding) <= {-1}, error_message
        forced = expected_blocks[: cfg.first_blocks] + expected_blocks[::-1][: cfg.local_blocks]
        assert set(forced) <= set(selected), error_message
        max_omitted_score = scores[row][list(set(expected_blocks) - set(selected))].max()
        min_extra_score = scores[row][list(set(selected) - set(expected_blocks))].min()
        assert min_extra_score >= max_omitted_score * (1 - support.TOP_K_TOLERANCE), error_message
