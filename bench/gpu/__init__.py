"""The CUDA backend against PyTorch's flash and cuDNN attention and compiled FlexAttention.

Run `python -m bench.gpu --help`. Rows are the CPU benchmark's `Case`s, allocated on the GPU and timed there.
"""
