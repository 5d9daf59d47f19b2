"""The back end for NVIDIA GPUs. Its modules import Triton."""
