"""The suites by name. Each is a function that yields rows; its docstring is the table's caption."""

SUITES = {
    "prefill": "bench.suites.prefill:make_causal_rows",
    "prefill-dtypes": "bench.suites.prefill:make_dtype_rows",
    "short": "bench.suites.prefill:make_short_rows",
    "gpt-oss": "bench.suites.prefill:make_gpt_oss_rows",
    "decode": "bench.suites.decode:make_long_cache_rows",
    "small-decode": "bench.suites.decode:make_short_cache_rows",
    "quantized-decode": "bench.suites.quantized_decode:make_rows",
    "training": "bench.suites.training:make_speed_rows",
    "memory": "bench.suites.training:make_memory_rows",
    "nsa-compressed": "bench.suites.nsa_compressed:make_rows",
    "nsa": "bench.suites.nsa:make_rows",
    "baddbmm": "bench.suites.baddbmm:make_rows",
    "grouped-matmul": "bench.suites.grouped:make_matmul_rows",
    "linear": "bench.suites.linear:make_rows",
    "moe": "bench.suites.moe:make_rows",
    "bias-grad": "bench.suites.grouped:make_bias_grad_rows",
    "rotary": "bench.suites.rotary:make_rows",
    "compat": "bench.suites.compat:make_rows",
    "model": "bench.suites.model:make_rows",
    "inference": "bench.suites.inference:make_rows",
    "sweep": "bench.suites.sweep:make_rows",
    "summary": "bench.suites.summary:make_rows",
}

#: The summary suite repeats rows of the others.
DEFAULT_SUITES = [name for name in SUITES if name != "summary"]

SORTED_BY_RATIO = {"sweep"}
