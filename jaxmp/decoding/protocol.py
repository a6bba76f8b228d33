"""What decoding asks of a model. `jaxmp.models.base.Model` says what each member does."""

from collections.abc import Mapping, Sequence
from typing import Protocol, TypeGuard

import jax
import numpy as np
from numpy.typing import ArrayLike

from jaxmp.nn.cache import Cache
from jaxmp.nn.embedding import Embedding
from jaxmp.nn.ids import TokenNames
from jaxmp.nn.inputs import Inputs


class SpecialTokens(Protocol):
    """The fields of a model's config that decoding reads."""

    @property
    def eos_token_id(self) -> Sequence[int]: ...

    @property
    def pad_token_id(self) -> int | None: ...


class Vocabulary(TokenNames, Protocol):
    """The part of a tokenizer that decoding uses."""

    def allowed_ids(self, rows: int, /) -> np.ndarray:
        """[rows] booleans: which rows of the embedding table are tokens."""
        ...

    def decode(self, ids: Sequence[int], /) -> str: ...


class Generator(Protocol):
    """An NNX module whose layers lie in a `Stack`."""

    @property
    def config(self) -> SpecialTokens: ...

    @property
    def tokenizer(self) -> Vocabulary | None: ...

    @property
    def embedding(self) -> Embedding: ...

    @property
    def keywords(self) -> Sequence[str]: ...

    @property
    def beam_rules(self) -> str: ...

    @property
    def position_limit(self) -> int | None: ...

    @property
    def reads_prompts_in_parts(self) -> bool: ...

    def prepare(self, keywords: Mapping[str, object], /) -> Inputs: ...

    def features(self, inputs: Inputs, /, *, cache: Cache) -> jax.Array: ...

    def logits(self, hidden: jax.Array, /) -> jax.Array: ...

    def position_step(self, positions: np.ndarray, /) -> ArrayLike: ...

    def eval(self) -> None: ...


def can_generate(model: object) -> TypeGuard[Generator]:
    """A model declares it with `generates = True`. An encoder has all the same members, and sets it to False."""
    return bool(getattr(model, "generates", False))
