"""What every architecture shares: the public call, and what the loss and decoding ask of a model."""

import dataclasses
from collections.abc import Mapping
from dataclasses import dataclass
from functools import partial
from typing import Any, ClassVar, NamedTuple, TypedDict, Unpack, final

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx

from jaxmp.errors import unknown
from jaxmp.models.config import Config
from jaxmp.models.text_format import TextFormat, text_format_of
from jaxmp.nn import Embedding, constrain
from jaxmp.nn.cache import Cache
from jaxmp.nn.embedding import logits_of
from jaxmp.nn.ids import check_positions
from jaxmp.nn.inputs import Inputs, count_positions, read_inputs, read_positions
from jaxmp.nn.pooler import Pooler
from jaxmp.nn.setup import execution_of, placement_of
from jaxmp.sharding.tracing import is_traced, staging
from jaxmp.types import Array

Keywords = Mapping[str, object]  # a model's inputs as the caller gave them, before any check

_HIDDEN = ("batch", "seq", "embed")
_REMEDIES = {
    "labels": "For the loss, call jaxmp.lm_loss(model, batch).",
    "loss_mask": "Set the labels to -100 wherever the loss should not count.",
}


class Readout(NamedTuple):
    """The operands of the output layer: the logits are `hidden @ weight.T + bias`."""

    hidden: jax.Array
    weight: nnx.Param  # [vocab, embed]
    bias: nnx.Param | None = None


class Hooks(TypedDict, total=False):
    """What a caller of `features` passes on to the model's `Stack`."""

    cache: Cache | None  # the KV cache, while decoding
    states: list[jax.Array] | None  # collects each layer's input


@jax.tree_util.register_dataclass
@dataclass(frozen=True, kw_only=True)
class Output:
    """What a model's call returns.

    logits: [batch, seq, vocab], float32; or None for a BERT without its masked-token head.
    last_hidden_state: [batch, seq, size].
    hidden_states: with `output_hidden_states=True`, each layer's input and then `last_hidden_state`.
    class_logits: [batch, classes], if the model has a classification head.
    """

    logits: Any
    last_hidden_state: jax.Array
    hidden_states: tuple[jax.Array, ...] | None = None
    class_logits: jax.Array | None = None


class Model(nnx.Module):
    """A causal language model with a tied output, until a subclass says otherwise.

    A subclass builds its layers, among them `embedding` and `pooler`, and implements `features`.
    """

    # The inputs that a call takes.
    keywords: ClassVar[tuple[str, ...]] = (
        "input_ids",
        "inputs_embeds",
        "attention_mask",
        "position_ids",
        "segment_ids",
    )
    # Whether the loss compares the logits at each token with the next token's label, or with its own.
    shift_labels: ClassVar[bool] = True
    # Whose beam search `generate` reproduces.
    beam_rules: ClassVar[str] = "transformers"
    generates: ClassVar[bool] = True

    config: Config
    embedding: Embedding
    pooler: Pooler | None

    def __init__(self, config: Config) -> None:
        self.config = config
        # Set by `load`: it names bad ids, limits generation, and is saved with the model. It has no static type,
        # so that users of a loaded model need not test it for None.
        self.tokenizer: Any = None

    def __call__(
        self,
        input_ids: object = None,
        attention_mask: object = None,
        position_ids: object = None,
        *,
        output_hidden_states: bool = False,
        **keywords: object,
    ) -> Output:
        """Run `input_ids` [batch, seq], or `inputs_embeds` [batch, seq, size].

        `attention_mask` is [batch, seq], added to the model's own pattern, or [batch, 1, q, k], in its
        place; 1 means attend. `segment_ids` [batch, seq] numbers the documents packed into a row: none sees
        another, and each counts its positions from 0.
        """
        named = {"input_ids": input_ids, "attention_mask": attention_mask, "position_ids": position_ids}
        inputs = self.prepare(named | keywords)
        graphdef, state = nnx.split(self)
        if staging() or is_traced((state, inputs)):
            return self._forward(inputs, output_hidden_states)

        placement = placement_of(self)
        if inputs.embeds is not None and placement.mesh is not None:
            embeds = jax.device_put(inputs.embeds, placement.storage(inputs.embeds.shape, _HIDDEN))
            inputs = dataclasses.replace(inputs, embeds=embeds)
        output, rng_counts = _compiled_forward(graphdef, output_hidden_states, state, inputs)
        nnx.update(self, rng_counts)
        return output

    def prepare(self, keywords: Keywords, labels: Array | None = None) -> Inputs:
        """Check the model's keywords and fill in their defaults. None counts as not given."""
        keywords = {name: value for name, value in keywords.items() if value is not None}
        for name in keywords:
            if name not in self.keywords:
                raise unknown(f"{type(self).__name__} input", name, self.keywords, _REMEDIES.get(name, ""))
        inputs = self._inputs(keywords, labels)
        return dataclasses.replace(inputs, positions=check_positions(inputs.positions, self.position_limit))

    def features(self, inputs: Inputs, **hooks: Unpack[Hooks]) -> jax.Array:
        """The last hidden state. `hooks` go to the model's `Stack`."""
        raise NotImplementedError

    def readout(self, hidden: jax.Array) -> Readout:
        """What the logits are made of. A family that scales or transforms its output overrides this."""
        return Readout(hidden, self.embedding.weight)

    @final
    def logits(self, hidden: jax.Array) -> jax.Array:
        """Override `readout` instead. The loss does not call this: it makes the logits a chunk at a time."""
        return logits_of(self, *self.readout(hidden))

    @property
    def has_logits(self) -> bool:
        return True

    def classify(self, hidden: jax.Array, inputs: Inputs) -> jax.Array | None:
        """The classification head's logits, if the model has one."""
        if not self.config.num_classes:
            return None
        assert self.pooler is not None
        index = self.pooled_index(inputs)[:, None, None]
        return self.pooler(jnp.take_along_axis(hidden, index, axis=1)[:, 0])

    def pooled_index(self, inputs: Inputs) -> Array:
        """The token of each row that the classification head reads: the last, which has seen all the others."""
        real = np.ones(inputs.shape, bool) if inputs.mask.keys is None else inputs.mask.keys
        return inputs.shape[1] - 1 - real[:, ::-1].argmax(1)

    @property
    def text_format(self) -> TextFormat:
        """How the tasks lay out text for this model."""
        return text_format_of(self.config)

    @property
    def position_limit(self) -> int | None:
        """The rows of the position table, if there is one."""
        return None

    @property
    def reads_prompts_in_parts(self) -> bool:
        """Whether, under a causal mask, no token's features depend on the tokens after it."""
        return True

    @property
    def positions_2d(self) -> bool:
        """Whether positions are [batch, 2, seq], as in blank infilling."""
        return False

    def position_step(self, positions: np.ndarray) -> int | tuple[int, int]:
        """What each generated token adds to the position, after a prompt with the `positions` [..., seq]."""
        return 1

    def describe(self) -> dict[str, object]:
        """What `load` needs to build this model again. It is empty for a user's subclass, which `load` cannot build."""
        if not type(self).__module__.startswith("jaxmp.models."):
            return {}
        return {"architecture": self.config.architecture, "config": self.config.to_dict()}

    def _inputs(self, keywords: Keywords, labels: Array | None) -> Inputs:
        """The checked keywords as `Inputs`. A family with keywords of its own overrides this."""
        return self._with_positions(self._read(keywords, causal=True), keywords.get("position_ids"))

    def _read(self, keywords: Keywords, *, causal: bool, prefix: str = "") -> Inputs:
        """The ids or embeddings and the mask, from the keywords whose names start with `prefix`."""
        table_shape = self.embedding.rows, self.config.hidden_size
        return read_inputs(keywords, table_shape, self.tokenizer, causal=causal, prefix=prefix)

    def _with_positions(self, inputs: Inputs, position_ids: object = None) -> Inputs:
        positions = count_positions(inputs) if position_ids is None else read_positions(position_ids, inputs.shape)
        return dataclasses.replace(inputs, positions=positions)

    def _embed(self, inputs: Inputs) -> jax.Array:
        """The input of the first layer, for `features` to call. A family that scales it overrides this."""
        if inputs.ids is not None:
            return self.embedding(inputs.ids)
        return constrain(self, jnp.asarray(inputs.embeds, execution_of(self).dtype), _HIDDEN)

    def _forward(self, inputs: Inputs, keep_states: bool) -> Output:
        states: list[jax.Array] | None = [] if keep_states else None
        hidden = self.features(inputs, states=states)
        logits = self.logits(hidden) if self.has_logits else None
        class_logits = self.classify(hidden, inputs)
        settle = placement_of(self).settle
        return Output(
            logits=None if logits is None else settle(logits, ("batch", "seq", "vocab")),
            last_hidden_state=settle(hidden, _HIDDEN),
            hidden_states=None if states is None else tuple(settle(x, _HIDDEN) for x in (*states, hidden)),
            class_logits=None if class_logits is None else settle(class_logits, ("batch", "classes")),
        )


@partial(jax.jit, static_argnums=(0, 1))
def _compiled_forward(
    graphdef: nnx.GraphDef[Model], keep_states: bool, state: nnx.State, inputs: Inputs
) -> tuple[Output, nnx.State]:
    # nnx.jit would return, and so copy, every weight.
    model = nnx.merge(graphdef, state, copy=True)
    return model._forward(inputs, keep_states), nnx.state(model, nnx.RngCount)
