"""Benchmarks of Treadle against the fastest known baselines. Run `python -m bench --help`.

A suite is a function that yields `Row`s (bench/case.py), listed in bench/suites/__init__.py. This module
imports nothing, because the command line must set environment variables before PyTorch is imported.
"""
