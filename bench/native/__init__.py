"""Benchmarks of the C++ interface. Run `python -m bench.native --help`."""
