"""Formats results as Markdown, line by line so that a run can print each row as it finishes."""

import statistics
from collections.abc import Iterable, Iterator

from bench.results import Footprint, Machine, Results, SuiteResults, Timing

TIMING_COLUMNS = (
    "workload",
    "Treadle",
    "best baseline",
    "baseline time",
    "speed-up",
    "throughput",
    "error",
    "target",
    "met",
    "notes",
)
FOOTPRINT_COLUMNS = ("workload", "Treadle's peak", "per token", "baselines' peaks", "limit", "met")
MET_LABELS = {True: "yes", False: "**no**", None: ""}


def format_table_row(cells: Iterable[str]) -> str:
    return "| " + " | ".join(cells) + " |"


def format_table_header(columns: tuple[str, ...]) -> str:
    return f"{format_table_row(columns)}\n{format_table_row('---' for _ in columns)}"


def format_duration(seconds: float) -> str:
    for unit, scale in (("us", 1e6), ("ms", 1e3)):
        if seconds * scale < 999.5:
            return f"{seconds * scale:.3g} {unit}"
    return f"{seconds:.3g} s"


def format_mebibytes(count: int) -> str:
    return f"{count / 2**20:.0f} MiB"


def describe_machine(machine: Machine) -> str:
    return (
        f"{machine.processor}, {machine.threads} thread{'s' * (machine.threads > 1)}; Treadle on "
        f"{machine.cpu_path}, PyTorch {machine.torch_version} on {machine.torch_capability}"
    )


def format_preamble(results: Results) -> str:
    machine = results.machine
    return (
        f"`{results.command}`\n\n{describe_machine(machine)}.\n"
        f"Limits measured in this run: fp32 FMA peak {machine.fma_peak / 1e9:.0f} GFLOP/s, "
        f"read bandwidth {machine.read_bandwidth / 1e9:.1f} GB/s (measured again in each memory-bound row).\n"
        "Times are medians of interleaved repeats. Errors are relative L2 errors against fp64, on a sample "
        "of a large output;\nfor whole models, against the baseline. Tensors are bf16 unless stated."
    )


def format_heading(suite: SuiteResults) -> str:
    return f"\n## {suite.name}\n\n{suite.description}"


def format_throughput(timing: Timing, machine: Machine) -> str:
    """Returns GB/s or GFLOP/s, whichever is the larger fraction of the machine's limit."""
    peak_fraction, bandwidth_fraction = (
        timing.compute_peak_fraction(machine),
        timing.compute_bandwidth_fraction(),
    )
    if bandwidth_fraction > peak_fraction:
        return f"{timing.traffic / timing.seconds / 1e9:.1f} GB/s ({bandwidth_fraction:.0%})"
    return f"{timing.flops / timing.seconds / 1e9:.0f} GFLOP/s ({peak_fraction:.0%})" if timing.flops else ""


def format_comparison_cells(timing: Timing) -> list[str]:
    """Returns the row name, Treadle's time, the best baseline, its time and the speed-up."""
    best = timing.best
    baseline = (
        [best, format_duration(timing.baselines[best]), f"{timing.ratio:.2f}x"] if best else ["", "", ""]
    )
    return [timing.name, format_duration(timing.seconds), *baseline]


def format_timing(timing: Timing, machine: Machine, all_baselines: bool) -> str:
    others = {**timing.controls, **(timing.baselines if all_baselines else {})}
    notes = [
        *(f"**FAILED: {failure}**" for failure in timing.failures),
        *(f"{name} {format_duration(seconds)}" for name, seconds in others.items()),
        *timing.notes,
    ]
    error = "" if timing.error is None else f"{timing.error:.1e}"
    target_status = [timing.target, MET_LABELS[timing.met]]
    return format_table_row(
        [
            *format_comparison_cells(timing),
            format_throughput(timing, machine),
            error,
            *target_status,
            "; ".join(notes),
        ]
    )


def format_footprint(footprint: Footprint) -> str:
    per_token = f"{footprint.peak_bytes / footprint.tokens / 1024:.1f} KiB" if footprint.tokens else ""
    baselines = "; ".join(f"{name} {format_mebibytes(count)}" for name, count in footprint.baselines.items())
    limit = "" if footprint.limit_bytes is None else format_mebibytes(footprint.limit_bytes)
    peak = format_mebibytes(footprint.peak_bytes)
    return format_table_row([footprint.name, peak, per_token, baselines, limit, MET_LABELS[footprint.met]])


def format_tables(rows: Iterable[Timing | Footprint], machine: Machine, all_baselines: bool) -> Iterator[str]:
    """Yields the lines lazily, with a new table header wherever the row type changes."""
    columns = None
    for row in rows:
        previous, columns = columns, TIMING_COLUMNS if isinstance(row, Timing) else FOOTPRINT_COLUMNS
        if columns != previous:
            yield f"\n{format_table_header(columns)}"
        yield format_timing(row, machine, all_baselines) if isinstance(row, Timing) else format_footprint(row)


def format_summary(suite: SuiteResults) -> str:
    sentences = []
    statuses = [row.met for row in (*suite.timings, *suite.footprints) if row.met is not None]
    if statuses:
        sentences.append(f"Targets met: {sum(statuses)} of {len(statuses)}.")
    ratios = [timing.ratio for timing in suite.timings if timing.ratio]
    if ratios:
        mean = statistics.geometric_mean(ratios)
        mean_target = max(timing.mean_ratio_target or 0 for timing in suite.timings)
        target_status = (
            f" (target {mean_target:g}x: {'met' if mean >= mean_target else '**not met**'})"
            if mean_target
            else ""
        )
        sentences.append(f"Geometric mean of the speed-ups: {mean:.2f}x{target_status}.")
    return "\n" + " ".join(sentences)


def format_document(results: Results, all_baselines: bool) -> Iterator[str]:
    yield format_preamble(results)
    for suite in results.suites:
        yield format_heading(suite)
        yield from format_tables([*suite.timings, *suite.footprints], results.machine, all_baselines)
        yield format_summary(suite)
