"""Speed targets. They combine with `|` and `&`. Compute-bound targets depend on the ISA."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass

import torch

import treadle

TREADLE = "Treadle"
BEST = "best"
#: The ISAs whose GEMMs have no dot-product instructions.
FP32_ISAS = ("portable", "neon", "avx2_fp32", "avx512")


@dataclass(frozen=True)
class Metrics:
    """The input of a target. `seconds` is keyed by implementation name; `BEST` is the fastest baseline."""

    seconds: Mapping[str, float]
    peak_fraction: float
    bandwidth_fraction: float


@dataclass(frozen=True)
class Target:
    """`is_met` returns None if the result depends on an implementation that was skipped."""

    text: str
    is_met: Callable[[Metrics], bool | None]

    def __or__(self, other: "Target") -> "Target":
        return self._combine_with(other, f"{self.text} or {other.text}", short_circuit=True)

    def __and__(self, other: "Target") -> "Target":
        return self._combine_with(other, f"{self.text}; {other.text}", short_circuit=False)

    def _combine_with(self, other: "Target", text: str, short_circuit: bool) -> "Target":
        def is_met(metrics: Metrics) -> bool | None:
            statuses = (self.is_met(metrics), other.is_met(metrics))
            if short_circuit in statuses:
                return short_circuit
            return None if None in statuses else not short_circuit

        return Target(text, is_met)


def _require_ratio(text: str, ratio: float, name: str) -> Target:
    def is_met(metrics: Metrics) -> bool | None:
        seconds = metrics.seconds
        return seconds[name] / seconds[TREADLE] >= ratio if name in seconds else None

    return Target(text, is_met)


def require_speedup(ratio: float, over: str = BEST) -> Target:
    return _require_ratio(f"no slower than {over}" if ratio == 1 else f"{ratio:g}x {over}", ratio, over)


def require_speedup_over_fastest(ratio: float, prefix: str) -> Target:
    """Requires `ratio` over the fastest of the implementations whose names start with `prefix`."""

    def is_met(metrics: Metrics) -> bool | None:
        names = [name for name in metrics.seconds if name.startswith(prefix)]
        return require_speedup(ratio, min(names, key=metrics.seconds.get, default=prefix)).is_met(metrics)

    return Target(require_speedup(ratio, prefix).text, is_met)


def require_speedup_over_first(ratio: float, names: Sequence[str]) -> Target:
    """Requires `ratio` over the first of `names` that ran."""

    def is_met(metrics: Metrics) -> bool | None:
        statuses = (require_speedup(ratio, name).is_met(metrics) for name in names)
        return next((status for status in statuses if status is not None), None)

    return Target(require_speedup(ratio, ", else ".join(names)).text, is_met)


def limit_slowdown(factor: float, of: str) -> Target:
    return _require_ratio(f"within {factor:g}x of {of}", 1 / factor, of)


def require_peak_fraction(fraction: float) -> Target:
    return Target(f"{fraction:.0%} of FMA peak", lambda metrics: metrics.peak_fraction >= fraction)


def require_bandwidth_fraction(fraction: float) -> Target:
    return Target(f"{fraction:.0%} of bandwidth", lambda metrics: metrics.bandwidth_fraction >= fraction)


def make_memory_bound_target(fraction: float) -> Target:
    """Requires `fraction` of the read bandwidth, or 70% of the FMA peak if the row is compute-bound."""
    return require_bandwidth_fraction(fraction) | require_peak_fraction(0.7)


def make_roofline_target(row_count: int, int8_quads: bool = False) -> Target:
    """Requires 85% of the read bandwidth or, above one row, 60% of the compute type's nominal peak.

    That peak is the FMA peak times the products per 32-bit lane: 2 for 16-bit pairs and 4 for `int8_quads`.
    """
    if row_count == 1:
        return require_bandwidth_fraction(0.85)
    products_per_lane = 1 if treadle.cpu_path() in FP32_ISAS else 4 if int8_quads else 2
    return require_bandwidth_fraction(0.85) | require_peak_fraction(0.6 * products_per_lane)


def make_fma_bound_target() -> Target:
    """Returns the target for workloads on fp32 FMA, which PyTorch uses too."""
    return require_speedup(1.5) | require_peak_fraction(0.8)


def has_dot_product_advantage(dtype: torch.dtype = torch.bfloat16) -> bool:
    """Returns whether the current ISA is expected to use faster instructions for `dtype` than PyTorch."""
    isa_name = treadle.cpu_path()
    return isa_name == "avx512_vnni" or (isa_name == "avx512_bf16" and dtype != torch.bfloat16)


def make_compute_bound_target(
    ratio: float, over: str = BEST, dtype: torch.dtype = torch.bfloat16
) -> Target | None:
    """Returns the current ISA's target for a 16-bit workload whose target is `ratio` on AVX-512 VNNI."""
    if has_dot_product_advantage(dtype):
        return require_speedup(ratio, over)
    isa_name = treadle.cpu_path()
    if isa_name == "portable":
        return None
    return require_speedup(1.5) if isa_name == "avx512_bf16" else make_fma_bound_target()
