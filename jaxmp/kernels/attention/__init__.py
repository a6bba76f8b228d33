"""Attention. `api` selects an implementation, and `mask_and_bias` describes the scores to all of them.

- `reference`, with `tiling`: plain JAX.
- `cudnn`, with `cudnn_lengths` and `cudnn_bias`, which express a mask in cuDNN's terms.
- `triton`, with `triton_kernels`: for dropout, and for the masks and biases that cuDNN takes only as an array.

`call` runs a GPU kernel on each device's shard.
"""
