"""Layers that declare logical axes, and the functions for writing more of them."""

from jaxmp.kernels.attention.mask import Mask
from jaxmp.kernels.attention.mask_and_bias import RelativeBias
from jaxmp.nn.attention.layer import Attention
from jaxmp.nn.block import Block
from jaxmp.nn.dropout import Dropout
from jaxmp.nn.embedding import Embedding
from jaxmp.nn.experts.layer import MixtureOfExperts
from jaxmp.nn.experts.routing import Routing
from jaxmp.nn.linear import Linear
from jaxmp.nn.losses import cross_entropy
from jaxmp.nn.mlp import MLP
from jaxmp.nn.norm import LayerNorm, RMSNorm
from jaxmp.nn.params import constrain, mesh_of, param, read
from jaxmp.nn.rotary import RopeScaling, Rotary
from jaxmp.nn.stack import Stack

__all__ = [
    "MLP",
    "Attention",
    "Block",
    "Dropout",
    "Embedding",
    "LayerNorm",
    "Linear",
    "Mask",
    "MixtureOfExperts",
    "RMSNorm",
    "RelativeBias",
    "RopeScaling",
    "Rotary",
    "Routing",
    "Stack",
    "constrain",
    "cross_entropy",
    "mesh_of",
    "param",
    "read",
]
