"""Whole models with random weights, and the loops that time their prefill and decode."""
