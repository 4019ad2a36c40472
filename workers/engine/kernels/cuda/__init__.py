"""Kernels for CUDA devices, in the Triton language."""
