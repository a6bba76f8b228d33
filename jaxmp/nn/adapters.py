"""Small trainable modules added to a frozen model, and their description in a checkpoint."""

import zlib
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import ClassVar

import jax
from flax import nnx

from jaxmp.errors import JaxmpError, some, unknown, warn
from jaxmp.nn.building import shard
from jaxmp.nn.experts.layer import leave_out_of_usage
from jaxmp.nn.params import freeze, is_frozen
from jaxmp.nn.paths import is_in_stack, places
from jaxmp.nn.setup import has_setup, placement_of, set_setup, setup_of
from jaxmp.nn.stacking import group_of, stacked
from jaxmp.sharding.seeds import as_key, seed_key
from jaxmp.sharding.tracing import staging
from jaxmp.types import Json

Settings = Mapping[str, Json]
Plan = Mapping[str, Settings]  # by the adapter's path, which ends in its kind: "layers.*.attention.query.lora"


class Adapter(nnx.Module):
    """Built as `Kind(owner, **settings, rngs=rngs)`, and kept in its owner's attribute named `kind`."""

    kind: ClassVar[str]

    def __init__(self, **settings: Json) -> None:
        self.settings = tuple(settings.items())

    @classmethod
    def fits(cls, owner: object) -> bool:
        """Whether this kind can adapt `owner`. By default, the owner must have an attribute for it."""
        return hasattr(owner, cls.kind)


Kinds = Sequence[type[Adapter]]


def adapters_of(model: nnx.Module) -> dict[str, Adapter]:
    """By path. Groups of a mixed `Stack` that share a path have equal settings, so one stands for all."""
    return {path: node for path, node in places(model) if isinstance(node, Adapter)}


def add_adapters(model: nnx.Module, kind: type[Adapter], owners: Sequence[str], settings: Settings, seed: int) -> None:
    """Give the modules at the paths `owners` an adapter each, on the model's mesh, and freeze all but the adapters.

    The path "" is the model itself.
    """
    plan = {f"{path}.{kind.kind}".lstrip("."): settings for path in owners}
    _attach(model, plan, [kind], seed)
    freeze(model)
    for _, node in places(model):
        if isinstance(node, Adapter):
            freeze(node, False)
    mesh = placement_of(model).mesh
    if mesh is not None and not staging():
        shard(model, mesh)


def without_adapters[M: nnx.Module](model: M) -> M:
    """A view of `model` that computes as if it had no adapters. It shares the weights, and `model` stays as it is.

    The view is in eval mode. It is the reference of preference tuning, and costs no memory:

    >>> reference_log_probs = jaxmp.token_log_probs(jaxmp.without_adapters(model), batch)
    """
    if not isinstance(model, nnx.Module):
        raise JaxmpError(f"without_adapters takes an nnx.Module, not {type(model).__name__}.")
    if not adapters_of(model):
        raise JaxmpError(
            "This model has no adapters, so the view would be the model itself. Call jaxmp.add_lora first, "
            "or give train_step a copy of the model as frozen=."
        )
    view = nnx.merge(*nnx.split(model))
    for _, module in list(nnx.iter_modules(view)):
        for name, child in list(vars(module).items()):
            if isinstance(child, Adapter):
                setattr(module, name, nnx.data(None))
    trained = [path for path, node in places(view) if isinstance(node, nnx.Param) and not is_frozen(node)]
    if trained:
        warn(f"The view without adapters shares {some(trained)}, which train too. So it is not quite the base model.")
    view.eval()
    leave_out_of_usage(view)
    return view


def describe_adapters(model: nnx.Module) -> dict[str, Json]:
    """The manifest's entries for a model with adapters: their settings, and which parameters are not frozen."""
    adapters = adapters_of(model)
    if not adapters:
        return {}
    trained = [path for path, node in places(model) if isinstance(node, nnx.Param) and not is_frozen(node)]
    return {
        "adapters": {path: dict(adapter.settings) for path, adapter in adapters.items()},
        "trained": list(dict.fromkeys(trained)),  # groups of a mixed `Stack` may share a path
    }


def with_adapters[M: nnx.Module](
    build: Callable[[nnx.Rngs], M], described: Mapping[str, Json], kinds: Kinds
) -> Callable[[nnx.Rngs], M]:
    """`build`, followed by adding what `describe_adapters` gave. A checkpoint may name only the given `kinds`."""
    plan = described.get("adapters")
    trained = described.get("trained", ())
    if not plan:
        return build

    def adapted(rngs: nnx.Rngs) -> M:
        model = build(rngs)
        _attach(model, plan, kinds, seed=0)
        for path, node in places(model):
            if isinstance(node, nnx.Param):
                owner, _, _ = path.rpartition(".")
                is_trained = path in trained or owner in plan
                freeze(node, not is_trained)
        return model

    return adapted


def _attach(model: nnx.Module, plan: Plan, kinds: Kinds, seed: int) -> None:
    """Build the adapters of `plan`, and give each to its owner."""
    by_name = {kind.kind: kind for kind in kinds}
    nodes = list(places(model))
    made = []
    for path, settings in plan.items():
        home, _, name = path.rpartition(".")
        if name not in by_name:
            raise unknown("kind of adapter", name, by_name, "It may need a newer jaxmp.")
        kind = by_name[name]
        # A path through a `Stack` leads to one owner in each group that has such a module.
        owners = [node for place, node in nodes if place == home and isinstance(node, nnx.Module) and kind.fits(node)]
        if not owners:
            raise JaxmpError(f"The model has no {home} that could take a {name} adapter. Is it the adapter's base?")
        key = jax.random.fold_in(as_key(seed_key(seed)), zlib.crc32(path.encode()))
        for group, owner in enumerate(owners):
            build = partial(_build, kind, owner, settings)
            own_key = jax.random.fold_in(key, group) if group else key
            adapter = stacked(build, *group_of(owner), own_key) if is_in_stack(home) else build(nnx.Rngs(own_key))
            adapter.eval()
            if has_setup(owner):
                set_setup(adapter, setup_of(owner))
            made.append((owner, name, adapter))
    for owner, name, adapter in made:  # only now, so that a mistake changes nothing
        setattr(owner, name, nnx.data(adapter))


def _build(kind: Callable[..., Adapter], owner: nnx.Module, settings: Settings, rngs: nnx.Rngs) -> Adapter:
    try:
        return kind(owner, **settings, rngs=rngs)
    except TypeError as error:
        raise JaxmpError(f"{dict(settings)} are not the settings of a {kind.__name__} adapter.") from error
