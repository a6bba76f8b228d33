"""Rotary position embeddings."""

import math
from dataclasses import asdict, dataclass, field
from typing import Literal, get_args

import jax
import jax.numpy as jnp
import numpy as np

from jaxmp.errors import JaxmpError, unknown
from jaxmp.types import Array

ScalingKind = Literal["linear", "llama3", "yarn", "dynamic"]
YARN_FIELDS = ("beta_slow", "beta_fast", "truncate", "attention_factor")


@dataclass(frozen=True, kw_only=True)
class RopeScaling:
    """A longer context than the `original_max_positions` that a model was trained for.

    linear: slows every frequency by `factor`.
    llama3: slows those that turn fewer than `low_freq_factor` times in the original context, keeps those that turn
        more than `high_freq_factor` times, and blends the rest.
    yarn: the same with `beta_slow` and `beta_fast`, which `truncate` rounds to whole channels. It also multiplies
        queries and keys by `attention_factor`, which defaults to 1 + 0.1 ln(factor).
    dynamic: raises theta for a sequence that is longer than the original context, by its length.
    """

    kind: ScalingKind
    factor: float
    low_freq_factor: float = 1.0
    high_freq_factor: float = 4.0
    original_max_positions: int = 8192
    beta_slow: float = 1.0
    beta_fast: float = 32.0
    truncate: bool = True
    attention_factor: float | None = None

    def __post_init__(self) -> None:
        if self.kind not in get_args(ScalingKind):
            raise unknown("kind of rope scaling", self.kind, get_args(ScalingKind))
        if self.factor <= 0 or self.high_freq_factor < self.low_freq_factor:
            raise JaxmpError(f"{self} needs a positive factor, and a high_freq_factor of at least low_freq_factor.")
        if not 0 < self.beta_slow <= self.beta_fast:
            raise JaxmpError(f"{self} needs a positive beta_slow, and a beta_fast that is at least as large.")
        if self.attention_factor is not None and self.kind != "yarn":
            raise JaxmpError(f"Only yarn scaling has an attention_factor. Leave it out for {self.kind} scaling.")

    @property
    def magnitude(self) -> float:
        """What the rotated channels are multiplied by."""
        if self.attention_factor is not None:
            return self.attention_factor
        return yarn_magnitude(self.factor) if self.kind == "yarn" else 1.0

    def to_dict(self) -> dict[str, object]:
        """Other kinds leave out YaRN's fields, so that their checkpoints and runs match those of release 0.1.0."""
        return {name: value for name, value in asdict(self).items() if self.kind == "yarn" or name not in YARN_FIELDS}

    def apply(self, frequencies: np.ndarray, theta: float) -> np.ndarray:
        """The frequencies for sequences of any length; or, if dynamic, for those within the original context."""
        if self.kind == "dynamic":
            return frequencies
        if self.kind == "linear":
            return frequencies / self.factor
        kept = self._kept_by_yarn(len(frequencies), theta) if self.kind == "yarn" else self._kept_by_llama3(frequencies)
        return frequencies * (kept + (1 - kept) / self.factor)

    def slowing(self, lengths: Array, pairs: int) -> jax.Array:
        """[..., pairs]: what dynamic scaling multiplies the frequencies by, in sequences of these `lengths` [...]."""
        excess = jnp.maximum(lengths - self.original_max_positions, 0) / self.original_max_positions
        # From the fastest pair, which is kept, to the slowest, which is slowed by the whole stretch.
        return (1 + self.factor * excess[..., None]) ** -np.linspace(0, 1, pairs, dtype=np.float32)

    def _kept_by_llama3(self, frequencies: np.ndarray) -> np.ndarray:
        turns = self.original_max_positions * frequencies / (2 * math.pi)
        if self.high_freq_factor == self.low_freq_factor:  # Llama 4 Scout blends none
            return (turns > self.low_freq_factor).astype(turns.dtype)
        return np.clip((turns - self.low_freq_factor) / (self.high_freq_factor - self.low_freq_factor), 0, 1)

    def _kept_by_yarn(self, pairs: int, theta: float) -> np.ndarray:
        def pair_that_turns(times: float) -> float:
            return pairs * math.log(self.original_max_positions / (2 * math.pi * times), theta)

        last_kept = pair_that_turns(self.beta_fast)
        first_slowed = pair_that_turns(self.beta_slow)
        if self.truncate:
            last_kept = math.floor(last_kept)
            first_slowed = math.ceil(first_slowed)
        last_kept = max(last_kept, 0)
        first_slowed = min(first_slowed, 2 * pairs - 1)  # YaRN's own bound counts channels, not pairs
        blended = first_slowed - last_kept or 0.001
        return 1 - np.clip((np.arange(pairs, dtype=np.float32) - last_kept) / blended, 0, 1)


def yarn_magnitude(factor: float, weight: float = 1.0) -> float:
    return 1 + 0.1 * weight * math.log(max(factor, 1))


@dataclass(frozen=True, kw_only=True)
class TemperatureTuning:
    """Llama 4's sharper attention in layers without rotary positions, which grows every `interval` positions."""

    interval: int
    scale: float

    def __call__(self, positions: Array) -> jax.Array:
        """What the query at each of `positions` is multiplied by."""
        return 1 + self.scale * jnp.log1p((positions + 1) // self.interval)


@dataclass(frozen=True, kw_only=True)
class Rotary:
    """Rotates the first `size` channels of each head by the position.

    Channel i is paired with i + size/2, or with its neighbour if `interleaved`. `half_precision` rounds the
    frequencies to float16, as some models were trained.
    """

    size: int
    theta: float = 10000.0
    scaling: RopeScaling | None = None
    interleaved: bool = False
    half_precision: bool = False

    def __post_init__(self) -> None:
        if self.size % 2:
            raise JaxmpError(f"Rotary embeddings need an even number of channels per head, not {self.size}.")

    def frequencies(self) -> np.ndarray:
        exponents = np.arange(0, self.size, 2, dtype=np.float32) / np.float32(self.size)
        # Rounded step by step as in PyTorch: the angle multiplies any last-bit difference by the position.
        frequencies = 1 / (self.theta ** exponents.astype(np.float64)).astype(np.float32)
        if self.scaling is not None:
            frequencies = self.scaling.apply(frequencies, self.theta)
        return frequencies.astype(np.float16 if self.half_precision else np.float32).astype(np.float32)

    @property
    def is_dynamic(self) -> bool:
        return self.scaling is not None and self.scaling.kind == "dynamic"

    def __call__(self, positions: Array, lengths: Array | None = None) -> "Rotation":
        """The rotation for `positions` [batch, seq]. With [batch, n, seq], each row turns `size` channels.

        Only dynamic scaling reads `lengths` [batch, seq], the length of each token's sequence. They default to each
        row's highest position plus one.
        """
        if positions.ndim == 2:
            positions = positions[:, None]
        frequencies: Array = self.frequencies()
        if self.scaling is not None and self.is_dynamic:
            if lengths is None:
                lengths = positions.max((1, 2))[:, None] + 1
            frequencies = frequencies * self.scaling.slowing(lengths[:, :, None, None], self.size // 2)
        angles = jnp.swapaxes(positions, 1, 2)[:, :, None, :, None].astype(jnp.float32) * frequencies
        cos = jnp.cos(angles)
        sin = jnp.sin(angles)
        if self.scaling is not None and self.scaling.magnitude != 1:
            cos *= self.scaling.magnitude
            sin *= self.scaling.magnitude
        return Rotation(cos, sin, self.interleaved)


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class Rotation:
    """The cosines and sines [batch, seq, 1, n, size/2] of one pass, shared by its layers.

    The layers that do not rotate multiply their queries by `query_scales` [batch, seq] instead, if there are any.
    """

    cos: jax.Array
    sin: jax.Array
    interleaved: bool = field(metadata={"static": True})
    query_scales: jax.Array | None = None

    def tempered(self, queries: jax.Array) -> jax.Array:
        if self.query_scales is None:
            return queries
        return (queries * self.query_scales[..., None, None]).astype(queries.dtype)

    def __call__(self, x: jax.Array) -> jax.Array:
        """Rotate `x` [batch, seq, heads, head_dim]."""
        rows, pairs = self.cos.shape[-2:]
        size = 2 * rows * pairs
        pair_axis = -1 if self.interleaved else -2  # the axis along which the two channels of a pair lie
        pair_shape = (pairs, 2) if self.interleaved else (2, pairs)
        paired = x[..., :size].reshape(*x.shape[:-1], rows, *pair_shape).astype(jnp.float32)
        cos = jnp.expand_dims(self.cos, pair_axis)
        sin = jnp.stack([-self.sin, self.sin], axis=pair_axis)
        turned = paired * cos + jnp.flip(paired, pair_axis) * sin  # concatenating two halves would not vectorise
        turned = turned.reshape(*x.shape[:-1], size).astype(x.dtype)
        if size == x.shape[-1]:
            return turned
        return jnp.concatenate([turned, x[..., size:]], axis=-1)
