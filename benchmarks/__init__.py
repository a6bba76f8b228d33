"""Benchmarks. Run them from the project's root, with nothing else running."""
