"""RMSNorm and LayerNorm: `reference` in plain JAX, and in `api` a Triton form for the norm of a residual branch."""
