"""The resident set size (RSS) of this process, on Linux."""

from pathlib import Path


def _read_status_bytes(name: str) -> int:
    fields = dict(line.split(":", 1) for line in Path("/proc/self/status").read_text().splitlines())
    return int(fields[name].split()[0]) * 1024


def reset_peak_rss() -> int:
    """Resets the peak to the current RSS, and returns that."""
    Path("/proc/self/clear_refs").write_text("5")
    return _read_status_bytes("VmRSS")


def get_peak_rss() -> int:
    return _read_status_bytes("VmHWM")
