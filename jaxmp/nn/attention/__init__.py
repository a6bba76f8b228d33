"""The attention layer.

`layer` projects the inputs and calls `jaxmp.kernels.attention`. `context` shards the call when the sequence is split,
and `variants` lets stacked layers differ in their window and their rotation.
"""
