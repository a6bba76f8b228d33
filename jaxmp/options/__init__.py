"""Groups of options, as frozen dataclasses. The commands' flags are made from their fields.

`--help` imports this package, so it must not import JAX, NumPy, Flax or any part of jaxmp that does.
"""
