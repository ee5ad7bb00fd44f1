"""llama.cpp and zentorch as baselines of whole models and of the expert layer.

llama.cpp runs in worker processes, which import this package and must not load PyTorch: it would bring its
own OpenMP runtime, and a C++ runtime that may be older than llama.cpp's.
"""
