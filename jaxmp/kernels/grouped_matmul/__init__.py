"""The grouped matmul of a mixture of experts. `api` selects between `reference` and `triton`."""
