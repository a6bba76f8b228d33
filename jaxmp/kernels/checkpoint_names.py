"""The names that kernels give to their results, by which a remat policy saves them for the backward pass."""

from jax import checkpoint_policies as policies

from jaxmp.internals import is_cudnn_attention

ATTENDED = "attended"  # the weighted sum of the values, and each query's logsumexp of the scores
PRODUCT = "product"  # a matmul with a custom gradient, which JAX does not recognise as one

# JAX hides cuDNN's logsumexp, so it cannot be given a name, and is saved by its primitive.
KEEP_ATTENDED = policies.save_from_both_policies(policies.save_only_these_names(ATTENDED), is_cudnn_attention)
