"""`python -m treadle` prints the version, processor, ISA, compute types, thread count and backends."""

import treadle
from treadle import _core

print(f"treadle {treadle.__version__}")
print(f"processor: {_core.get_cpu_identity()}")
print(f"CPU path: {treadle.cpu_path()} (available: {', '.join(treadle.cpu_paths())})")
prefill, decoding, backward, matmul = _core.get_cpu_compute_types()
print(f"compute types for bf16: prefill {prefill}, decoding {decoding}, backward {backward}, matmul {matmul}")
print(f"threads: {_core.thread_count()}")
print(f"backends: {', '.join(_core.get_backends())}")
