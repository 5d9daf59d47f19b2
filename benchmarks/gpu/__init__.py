"""Checks and timings for a GPU. They need only PyTorch, Triton, safetensors, tokenizers and transformers."""
