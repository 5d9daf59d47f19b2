"""Benchmarks of Stapes, run from the repository root with `python -m benchmarks.<name>`."""
