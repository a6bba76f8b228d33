"""Time-LLM: patches of a series, rewritten as mixtures of word prototypes, and read by a frozen language model."""

import dataclasses
import math
from dataclasses import dataclass

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx
from jax.typing import DTypeLike

from jaxmp import nn
from jaxmp.errors import JaxmpError, whole_number
from jaxmp.kernels.matmul.api import matmul_precision
from jaxmp.models.base import Model
from jaxmp.nn.adapters import Adapter
from jaxmp.nn.cache import Cache
from jaxmp.nn.inputs import Inputs
from jaxmp.nn.params import Dims, named_sizes
from jaxmp.nn.setup import execution_of
from jaxmp.types import Array, Json

EPSILON = 1e-5  # added to a window's variance before it is normalised
_KERNEL_SIZE = 3  # of the convolution over patches


@dataclass(frozen=True, kw_only=True)
class ForecasterSettings:
    """Checkpoints store these by name, so the names are permanent. `jaxmp.tasks.Forecast` describes them."""

    input_length: int
    horizon: int
    patch_length: int
    stride: int
    patch_width: int
    reprogramming_heads: int
    reprogramming_width: int
    prototypes: int
    forecast_dropout: float
    description: str
    mask_padding: bool


class Forecaster(Adapter):
    """The trained layers around a backbone, which holds them as `model.forecaster`.

    `settings` are the fields of `ForecasterSettings`.
    """

    kind = "forecaster"

    @classmethod
    def fits(cls, owner: object) -> bool:
        return isinstance(owner, Model)

    def __init__(self, backbone: Model, *, rngs: nnx.Rngs, **settings: Json) -> None:
        config = ForecasterSettings(**settings)
        super().__init__(**dataclasses.asdict(config))
        vocab_size, hidden_size = backbone.embedding.weight.shape
        _check_sizes(config, hidden_size)
        self.config = config
        # The series is padded at its end by one stride, which makes one more patch.
        self.num_patches = (config.input_length - config.patch_length) // config.stride + 2

        def linear(inputs: Dims, outputs: Dims, gain: float = 1, bias: bool = True) -> nn.Linear:
            fan_in = math.prod(size for _, size in named_sizes(inputs))
            return nn.Linear(inputs, outputs, bias=bias, init=nnx.initializers.normal(gain / fan_in**0.5), rngs=rngs)

        embed = {"embed": hidden_size}
        heads = {"heads": config.reprogramming_heads, "head_dim": config.reprogramming_width}
        patch = [(None, config.patch_width)]
        self.patch = linear([(None, config.patch_length), (None, _KERNEL_SIZE)], patch, bias=False)
        # Embeddings are small. Without a gain the prototypes look alike, and attention starts out uniform.
        self.mapping = linear({"vocab": vocab_size}, [(None, config.prototypes)], gain=8)
        self.query = linear(patch, heads)
        self.key = linear(embed, heads)
        self.value = linear(embed, heads)
        self.output = linear(heads, embed, gain=0.3)
        features = [(None, config.reprogramming_width), (None, self.num_patches)]
        self.head = linear(features, [(None, config.horizon)], gain=0.1)
        self.patch_dropout = nn.Dropout(config.forecast_dropout, rngs=rngs)
        self.head_dropout = nn.Dropout(config.forecast_dropout, rngs=rngs)
        self.attention_dropout = nn.Dropout(config.forecast_dropout, rngs=rngs)

    def __call__(self, backbone: Model, series: Array, prompt_ids: Array, prompt_mask: Array) -> jax.Array:
        """The forecast [batch, horizon] of `series` [batch, input_length]. `prompt_mask` is False on padding."""
        series = jnp.asarray(series, jnp.float32)
        mean = series.mean(1, keepdims=True)
        scale = jnp.sqrt(series.var(1, keepdims=True) + EPSILON)
        patches = self.reprogram(backbone, self.embed((series - mean) / scale))
        hidden = read_after_prompt(backbone, patches, prompt_ids, jnp.asarray(prompt_mask, bool))
        features = jnp.swapaxes(hidden[..., : self.config.reprogramming_width], 1, 2)
        forecast = self.head_dropout(self.head(features))
        return forecast.astype(jnp.float32) * scale + mean

    def embed(self, series: jax.Array) -> jax.Array:
        """Each patch's embedding: a circular convolution over the patch and its two neighbours."""
        neighbours = (np.arange(self.num_patches)[:, None] + np.arange(_KERNEL_SIZE) - 1) % self.num_patches
        starts = self.config.stride * neighbours
        steps = starts[:, None, :] + np.arange(self.config.patch_length)[:, None]  # [patch, step, neighbour]
        steps = np.minimum(steps, series.shape[1] - 1)  # the padding repeats the last value
        return self.patch_dropout(self.patch(series[:, steps]))

    def reprogram(self, backbone: Model, patches: jax.Array) -> jax.Array:
        """The patches as inputs of the backbone, by cross-attention from them to the prototypes."""
        prototypes = self._prototypes(backbone)
        keys = self._project(prototypes, self.key)
        values = self._project(prototypes, self.value)
        queries = self.query(patches) * self.config.reprogramming_width**-0.5
        scores = self._einsum("bphd,hnd->bhpn", queries, keys, dtype=jnp.float32)
        scores = nn.constrain(self, scores, ("batch", "heads", None, None))
        weights = self.attention_dropout(jax.nn.softmax(scores).astype(values.dtype))
        return self.output(self._einsum("bhpn,hnd->bphd", weights, values))

    def _prototypes(self, backbone: Model) -> jax.Array:
        """Learned mixtures of the backbone's word embeddings: [prototypes, embed]."""
        # Both are sharded over the vocabulary, so only the prototypes cross between devices.
        mixtures = nn.read(self, self.mapping.weight)
        words = nn.read(backbone, backbone.embedding.weight)
        prototypes = nn.constrain(self, self._einsum("nv,ve->ne", mixtures, words), (None, "embed"))
        return prototypes + self._bias(self.mapping)[:, None]

    def _project(self, prototypes: jax.Array, linear: nn.Linear) -> jax.Array:
        """[heads, prototypes, head_dim]. Calling `linear` would shard the prototypes as if they were a batch."""
        return self._einsum("ne,hde->hnd", prototypes, nn.read(self, linear.weight)) + self._bias(linear)[:, None]

    def _bias(self, linear: nn.Linear) -> jax.Array:
        assert linear.bias is not None
        return nn.read(self, linear.bias)

    def _einsum(self, subscripts: str, a: jax.Array, b: jax.Array, dtype: DTypeLike | None = None) -> jax.Array:
        precision = matmul_precision(execution_of(self).dtype)
        return jnp.einsum(subscripts, a, b, precision=precision, preferred_element_type=dtype)


def _check_sizes(config: ForecasterSettings, hidden_size: int) -> None:
    if config.reprogramming_width > hidden_size:
        raise JaxmpError(
            f"reprogramming_width is {config.reprogramming_width}, but the backbone is only {hidden_size} wide. "
            "Lower it."
        )
    if config.patch_length > config.input_length:
        raise JaxmpError(
            f"patch_length ({config.patch_length}) is longer than input_length ({config.input_length}). Lower it."
        )
    whole_number("stride", config.stride)


def has_forecaster(model: Model) -> bool:
    return hasattr(model, Forecaster.kind)


def forecaster_of(model: Model) -> Forecaster:
    if not has_forecaster(model):
        raise JaxmpError(
            "This model has not been trained to forecast. Train it, or give Time-LLM's file as --time-llm-weights."
        )
    return getattr(model, Forecaster.kind)


def read_after_prompt(backbone: Model, patches: jax.Array, prompt_ids: Array, prompt_mask: jax.Array) -> jax.Array:
    """The backbone's last hidden states at the patches. The prompt's padding is hidden, and takes no position."""
    batch, num_patches, _ = patches.shape
    prompt_length = prompt_mask.shape[1]
    key_mask = jnp.concatenate([prompt_mask, jnp.ones((batch, num_patches), bool)], 1)
    positions = jnp.maximum(jnp.cumsum(key_mask, 1) - 1, 0)
    if not backbone.generates:
        embeds = jnp.concatenate([backbone.embedding(prompt_ids), patches], 1)
        inputs = backbone.prepare({"inputs_embeds": embeds, "attention_mask": key_mask, "position_ids": positions})
        return backbone.features(inputs)[:, -num_patches:]

    # A causal prompt does not depend on the patches, so it fills a KV cache in a pass that needs no gradient.
    cache = Cache()
    prompt = Inputs(ids=prompt_ids, mask=nn.Mask(causal=True, keys=prompt_mask), positions=positions[:, :prompt_length])
    backbone.features(prompt, cache=cache)
    patch_slots = prompt_length + jnp.arange(num_patches)[None]
    allowed = nn.Mask(causal=True, keys=key_mask).allowed(patch_slots, prompt_length + num_patches)
    inputs = Inputs(embeds=patches, mask=nn.Mask(dense=allowed), positions=positions[:, prompt_length:])
    return backbone.features(inputs, cache=cache)


def cut_layers(model: Model, count: int) -> None:
    """Keep the first `count` layers, in place."""
    for _, child in nnx.iter_children(model):
        if isinstance(child, nn.Stack):
            child.truncate(count)
    model.config = dataclasses.replace(model.config, num_layers=count)
