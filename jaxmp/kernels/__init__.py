"""Operations on arrays, each with a reference in plain JAX that runs on any device.

A GPU kernel replaces a reference only after `dispatch` has validated it on the user's own device. Nothing here imports
NNX, and only the modules named `triton_kernels` import Triton.
"""
