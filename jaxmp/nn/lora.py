"""LoRA: a low-rank update beside frozen linear layers."""

import math
from collections.abc import Callable, Sequence
from functools import partial

import jax
import jax.numpy as jnp
from flax import nnx

from jaxmp.errors import JaxmpError, real_number, unknown, warn, whole_number
from jaxmp.nn.adapters import Adapter, adapters_of, add_adapters
from jaxmp.nn.dropout import Dropout
from jaxmp.nn.experts.mlps import ExpertLinear, LowRank, Matrices
from jaxmp.nn.experts.routing import Router
from jaxmp.nn.linear import Linear, project
from jaxmp.nn.params import freeze, param, read
from jaxmp.nn.paths import is_in_stack, places
from jaxmp.nn.peft_names import our_names
from jaxmp.nn.provenance import note_changed
from jaxmp.nn.quantized import kind_of
from jaxmp.nn.quantizing import dequantize_model
from jaxmp.nn.setup import placement_of
from jaxmp.nn.stacking import for_each_layer, layer_dims
from jaxmp.sharding.padded import is_padded
from jaxmp.sharding.storage import as_stored, in_layer_order

Adaptable = Linear | ExpertLinear


class LoRA(Adapter):
    """Adds alpha / rank * b @ a @ dropout(x) to a `Linear`. `b` starts at zero.

    On an `ExpertLinear`, each expert has its own `a` and `b`, and there is no dropout.
    """

    kind = "lora"
    _matmul_weights = ("a", "b")

    def __init__(self, linear: Adaptable, *, rank: int, alpha: float, dropout: float, rngs: nnx.Rngs) -> None:
        super().__init__(rank=whole_number("rank", rank), alpha=real_number("alpha", alpha), dropout=dropout)
        self.output_axes = linear.output_axes
        self.scale = alpha / rank
        dims = layer_dims(linear.weight)
        experts = [dims.pop(0)] if isinstance(linear, ExpertLinear) else []
        if experts and dropout:
            raise JaxmpError(
                "LoRA on experts has no dropout. Set the dropout to 0, or name only other targets, "
                'such as "query" and "value".'
            )
        outputs = dims[: len(self.output_axes)]
        inputs = dims[len(self.output_axes) :]
        bound = math.prod(size for _, size in inputs) ** -0.5  # as in PEFT
        uniform = partial(jax.random.uniform, minval=-bound, maxval=bound)
        self.a = param([*experts, ("rank", rank), *inputs], uniform, rngs=rngs)
        self.b = param([*experts, *outputs, ("rank", rank)], nnx.initializers.zeros, rngs=rngs)
        self.dropout = Dropout(real_number("dropout", dropout), rngs=rngs)

    def __call__(self, x: jax.Array) -> jax.Array:
        return self.expand(project(self, self.dropout(x), self.a, None, ("rank",)))

    def get_input_factor(self) -> jax.Array | None:
        """None under dropout, since each adapter then sees its own input."""
        return None if self.dropout.rate else read(self, self.a)

    def expand(self, low_rank: jax.Array) -> jax.Array:
        return project(self, low_rank * self.scale, self.b, None, self.output_axes)

    def factors(self) -> LowRank:
        """For the experts, which apply the update themselves."""
        a = Matrices.read(self, self.a)
        return LowRank(Matrices(a.values * self.scale, a.axes), Matrices.read(self, self.b))


def add_lora[M: nnx.Module](
    model: M,
    rank: int = 8,
    *,
    alpha: float | None = None,
    dropout: float = 0.0,
    targets: str | Sequence[str] = ("query", "value"),
    seed: int = 0,
    modules_to_save: str | Sequence[str] = (),
) -> M:
    """Freeze `model` and give its `targets` float32 adapters, in place. Its outputs stay the same until it trains.

    A target is the end of a `jaxmp.nn.Linear`'s path, such as "query" or "cross_attention.key", or "all" for every
    one inside the blocks, the experts' included. PEFT's names, such as "q_proj", work too.
    `alpha` defaults to twice the rank.
    `modules_to_save`, such as "embedding", are trained whole in float32, and saved with the adapters.
    """
    if not isinstance(model, nnx.Module):
        raise JaxmpError(f"add_lora takes an nnx.Module first, not {type(model).__name__}.")
    rank = whole_number("rank", rank)
    settings = {"rank": rank, "alpha": 2.0 * rank if alpha is None else alpha, "dropout": dropout}
    _warn_of_gate(model, targets, modules_to_save)
    whole = _weights_of(model, modules_to_save)
    if any(map(kind_of, whole)):
        raise JaxmpError("modules_to_save names a quantised layer, which cannot be trained. Make it a target instead.")
    add_adapters(model, LoRA, _targets(model, targets), settings, seed)
    for weight in whole:
        weight.set_value(jax.tree.map(lambda x: x.astype(jnp.float32), weight.get_value()))
        freeze(weight, False)
    return model


def _warn_of_gate(model: nnx.Module, *lists: str | Sequence[str]) -> None:
    names = [name for listed in lists for name in ([listed] if isinstance(listed, str) else listed)]
    says_gate = any(name.rpartition(".")[2] == "gate" for name in names)
    if says_gate and any(map(our_names, names)) and any(isinstance(node, Router) for _, node in places(model)):
        warn(
            '"gate" is the gate projection of the MLPs and the experts, and not the router, as it is among PEFT\'s '
            'names. To train the router, put "router" in modules_to_save.'
        )


def _weights_of(model: nnx.Module, modules: str | Sequence[str]) -> list[nnx.Param]:
    nodes = list(places(model))
    paths = [path for path, node in nodes if isinstance(node, nnx.Module)]
    chosen: list[str] = []
    for name in [modules] if isinstance(modules, str) else modules:
        found = _ending_in(name, paths)
        if not found and "head" in (name, *our_names(name)):  # it is tied to the embedding
            found = _ending_in("embedding", paths)
        if not found:
            raise unknown("module to save", name, {path.rpartition(".")[2] for path in paths} - {"", "*"})
        chosen += found
    prefixes = tuple(f"{path}." for path in chosen)
    return [node for path, node in nodes if isinstance(node, nnx.Param) and path.startswith(prefixes)]


def _ending_in(name: str, paths: list[str]) -> list[str]:
    """The paths that end in `name`, or else in what PEFT means by it."""
    for endings in ((name,), our_names(name)):
        if found := [path for path in paths if any(f".{path}".endswith(f".{ending}") for ending in endings)]:
            return found
    return []


def _targets(model: nnx.Module, targets: str | Sequence[str]) -> list[str]:
    if any(isinstance(adapter, LoRA) for adapter in adapters_of(model).values()):
        raise JaxmpError("This model has LoRA adapters already. Go on training them, or call jaxmp.merge_lora first.")
    linears = [path for path, node in places(model) if isinstance(node, Adaptable)]
    if not linears or not targets:
        raise JaxmpError("LoRA needs a target, and a model with jaxmp.nn.Linear layers. For nnx.Linear, see nnx.LoRA.")
    if isinstance(targets, str):
        targets = [targets]
    return [path for target in targets for path in _matching(target, linears)]


def _matching(target: str, paths: list[str]) -> list[str]:
    if target in ("all", "all-linear"):
        # In a model without a `Stack`, nothing marks the blocks, so every layer counts.
        return list(filter(is_in_stack, paths)) or paths
    found = _ending_in(target, paths)
    if not found:
        names = {path.rpartition(".")[2] for path in paths}
        raise unknown("LoRA target", target, {"all", *names})
    return found


def merge_lora[M: nnx.Module](model: M) -> M:
    """Add each adapter to its weight and remove it, in place. Unless other adapters remain, all weights train again.

    A quantised model becomes a plain one, in its compute dtype, since rounding the sums would lose much of the update.
    """
    linears = [node for _, node in places(model) if isinstance(node, Adaptable) and node.lora is not None]
    if not linears:
        raise JaxmpError("This model has no LoRA adapters to merge.")
    dequantize_model(model)
    note_changed(model, (linear.weight for linear in linears))
    for linear in linears:
        _merge_into(linear)
    if not adapters_of(model):
        freeze(model, False)
    return model


def _merge_into(linear: Adaptable) -> None:
    lora = linear.lora
    assert isinstance(lora, LoRA)

    placement = placement_of(linear)
    weights = linear.weight, lora.a, lora.b

    def merge(weights: tuple[nnx.Param, ...], scale: float) -> jax.Array:
        merged: Callable[..., jax.Array] = partial(_merged, scale=scale)
        if isinstance(linear, ExpertLinear):
            merged = jax.vmap(merged)
        arrays = jax.tree.leaves(in_layer_order(weights, placement))
        result = for_each_layer(merged, linear.weight)(*arrays)
        stored = weights[0].get_value()
        return as_stored(weights[0].replace(result), placement).get_value() if is_padded(stored) else result

    shardings = jax.tree.map(lambda array: array.sharding, linear.weight.get_value())
    linear.weight.set_value(jax.jit(merge, out_shardings=shardings)(weights, lora.scale))
    linear.lora = nnx.data(None)


def _merged(weight: jax.Array, a: jax.Array, b: jax.Array, scale: float) -> jax.Array:
    update = jnp.tensordot(b, a, 1, precision="highest", preferred_element_type=jnp.float32)
    return (weight + scale * update).astype(weight.dtype)
