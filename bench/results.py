"""The results of a run, as dataclasses that serialize to JSON."""

import json
from dataclasses import asdict, dataclass, field
from pathlib import Path


@dataclass
class Machine:
    processor: str
    threads: int
    cpu_path: str
    torch_version: str
    torch_capability: str
    fma_peak: float
    read_bandwidth: float


@dataclass
class Timing:
    name: str
    seconds: float
    #: Seconds per call of each validated baseline. Those far slower than the best have only an estimate.
    baselines: dict[str, float]
    controls: dict[str, float]
    flops: float
    traffic: float
    error: float | None
    #: The accuracy checks that Treadle's output failed.
    failures: list[str]
    notes: list[str]
    #: Bytes/s of the bandwidth probe in the same rounds, or 0 if `traffic` is 0.
    read_bandwidth: float = 0
    mean_ratio_target: float | None = None
    target: str = ""
    met: bool | None = None

    @property
    def best(self) -> str | None:
        return min(self.baselines, key=self.baselines.__getitem__, default=None)

    @property
    def ratio(self) -> float | None:
        return min(self.baselines.values()) / self.seconds if self.baselines else None

    def compute_peak_fraction(self, machine: Machine) -> float:
        return self.flops / self.seconds / machine.fma_peak

    def compute_bandwidth_fraction(self) -> float:
        return self.traffic / self.seconds / self.read_bandwidth if self.traffic else 0


@dataclass
class Footprint:
    """Peak resident memory in bytes, excluding the inputs."""

    name: str
    peak_bytes: int
    baselines: dict[str, int]
    tokens: int
    limit_bytes: int | None

    @property
    def met(self) -> bool | None:
        return None if self.limit_bytes is None else self.peak_bytes <= self.limit_bytes


@dataclass
class SuiteResults:
    name: str
    description: str
    timings: list[Timing] = field(default_factory=list)
    footprints: list[Footprint] = field(default_factory=list)


@dataclass
class Results:
    command: str
    machine: Machine
    suites: list[SuiteResults] = field(default_factory=list)

    def save(self, path: Path) -> None:
        path.write_text(json.dumps(asdict(self), indent=1) + "\n")

    @classmethod
    def load(cls, path: Path) -> "Results":
        saved = json.loads(path.read_text())
        suites = [
            SuiteResults(
                suite["name"],
                suite["description"],
                [Timing(**timing) for timing in suite["timings"]],
                [Footprint(**footprint) for footprint in suite["footprints"]],
            )
            for suite in saved["suites"]
        ]
        return cls(saved["command"], Machine(**saved["machine"]), suites)
