"""Identifies the gate of an experts module as an activation of `treadle.apply_moe`."""

import functools
import itertools
import math
from collections.abc import Callable
from types import SimpleNamespace
from typing import Any, NoReturn

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.utils._python_dispatch import _disable_current_modes
from transformers import activations

# The activation, limit, alpha and interleaved arguments of `treadle.apply_moe`.
Gate = tuple[str, float | None, float | None, bool]
# The same, with the names of the module's attributes in place of the limit and alpha.
_Formula = tuple[str, str | None, str | None, bool]

# The attributes that a gate may read besides act_fn, with the values that it is evaluated on.
_LIMITS = {"limit": 2.5, "swiglu_limit": 3.5}
_ALPHAS = {"alpha": 1.25, "swiglu_alpha": 1.5}
_ATTRIBUTES = _LIMITS | _ALPHAS
# By the class of act_fn, or the function itself.
_ACTIVATION_NAMES: dict[Any, str] = {
    **dict.fromkeys((F.silu, nn.SiLU, activations.SiLUActivation), "swiglu"),
    **dict.fromkeys((activations.GELUTanh, activations.NewGELUActivation), "geglu"),
}
_FUNCTIONS: dict[str, Callable[[Tensor], Tensor]] = {
    "swiglu": F.silu,
    "geglu": functools.partial(F.gelu, approximate="tanh"),
}


def get_gate(module: Any) -> Gate | None:
    """Returns the gate of `module`, or `None` if `treadle.apply_moe` does not implement the layer.

    It keeps no state per module, so `torch.compile` guards on the gate's definition, not on the module.
    """
    attributes = module.__dict__
    if not module.has_gate or module.has_post_expert_norm or "_apply_gate" in attributes:
        return None
    names: tuple[str, ...] = ()
    unset_names: tuple[str, ...] = ()
    for name in _ATTRIBUTES:
        value = attributes.get(name, ())
        if value is None:
            unset_names += (name,)
        elif isinstance(value, (int, float)) and 0 < value < math.inf:
            names += (name,)
    act_fn = module._modules.get("act_fn")
    activation = _ACTIVATION_NAMES.get(attributes.get("act_fn") if act_fn is None else type(act_fn))
    formula = _get_formula(type(module)._apply_gate, activation, names, unset_names)
    if formula is None:
        return None
    activation, limit, alpha, interleaved = formula
    return activation, limit and attributes[limit], alpha and attributes[alpha], interleaved


@torch.compiler.assume_constant_result  # type: ignore[untyped-decorator]
def _get_formula(*definition: Any) -> _Formula | None:
    return _identify_formula(*definition)


class _ModuleStub(SimpleNamespace):
    def __getattr__(self, name: str) -> NoReturn:
        raise LookupError(name)  # getattr with a default would hide an AttributeError


@functools.cache
def _identify_formula(
    apply_gate: Any, activation: str | None, names: tuple[str, ...], unset_names: tuple[str, ...]
) -> _Formula | None:
    """Evaluates `apply_gate` on a stub with only these attributes, and compares it with each formula."""
    stub = _ModuleStub(**{name: _ATTRIBUTES[name] for name in names}, **dict.fromkeys(unset_names))
    if activation is not None:
        stub.act_fn = _FUNCTIONS[activation]
    limits, alphas = ([None, *(name for name in names if name in table)] for table in (_LIMITS, _ALPHAS))
    with _disable_current_modes():
        # Both signs, and magnitudes up to about 1e5 that expose any clamp.
        probe = (
            (12 * torch.arange(4096, dtype=torch.float64, device="cpu").square().sin()).sinh().view(-1, 64)
        )
        try:
            actual = apply_gate(stub, probe.clone()).double()
        except Exception:  # It needs more than the stub: a parameter, a method, a width or a GPU.
            return None
        for formula in itertools.product(("swiglu", "geglu", "swiglu_oai"), limits, alphas, (False, True)):
            if formula[0] == "swiglu_oai" and None in formula:  # `None` would select apply_moe's default
                continue
            expected = _compute_gate(probe, formula)
            # The tolerance admits a gate that computes in fp32, but not GELU without the tanh approximation.
            if actual.shape == expected.shape and torch.allclose(actual, expected, rtol=2e-6, atol=2e-6):
                return formula
    return None


def _compute_gate(rows: Tensor, formula: _Formula) -> Tensor:
    activation, limit, alpha, interleaved = formula
    gate, up = (rows[:, ::2], rows[:, 1::2]) if interleaved else rows.chunk(2, dim=1)
    if limit is not None:
        gate, up = gate.clamp(max=_LIMITS[limit]), up.clamp(-_LIMITS[limit], _LIMITS[limit])
    if activation == "geglu":
        return _FUNCTIONS[activation](gate) * up
    factor = 1.0 if alpha is None else _ALPHAS[alpha]
    return gate * torch.sigmoid(factor * gate) * (up + 1 if activation == "swiglu_oai" else up)
