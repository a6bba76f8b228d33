"""Warnings for the ways to use a second model, such as a reference or a teacher, that go wrong in silence."""

from collections.abc import Iterator

import jax
from flax import nnx

from jaxmp.dtypes import is_float
from jaxmp.errors import warn
from jaxmp.internals import constants_of
from jaxmp.nn.adapters import adapters_of
from jaxmp.nn.dropout import Dropout
from jaxmp.nn.embedding import Embedding

_REMEDY = 'For a reference or a teacher, give train_step frozen={"ref": ref}, and take ref as an argument of loss_fn.'
_HARMLESS_BYTES = 2**20  # of one array, such as the weights of classes or positions
_TABLES = Embedding | nnx.Embed


def warn_of_wrapped_models(model: nnx.Module, params: nnx.State, *, by_default: bool) -> None:
    """`params` are the weights to train, chosen `by_default` or by the user."""
    trained = {id(weight) for _, weight in nnx.to_flat_state(params)}
    has_adapters = bool(adapters_of(model))
    for path, inner in _wrapped_models(model):
        is_trained = [id(weight) in trained for _, weight in nnx.to_flat_state(nnx.state(inner, nnx.Param))]
        if all(is_trained) and has_adapters and by_default:
            dropout = ", with its dropout on" if _has_dropout(inner) else ""
            warn(f"All weights of {path} are trained{dropout}, although the model beside it has adapters. {_REMEDY}")
        elif not any(is_trained) and _has_dropout(inner):
            warn(f"{path} is not trained, but its dropout runs: a step overrides its eval(). {_REMEDY}")


def warn_of_baked_weights(step: jax.stages.Traced) -> None:
    """Device arrays that a loss function closes over become constants of the program."""
    arrays = {id(x): x for x in constants_of(step) if isinstance(x, jax.Array) and is_float(x.dtype)}.values()
    size = sum(x.nbytes for x in arrays)
    if size > _HARMLESS_BYTES or (len(arrays) > 1 and any(x.ndim > 1 for x in arrays)):
        warn(
            f"loss_fn closes over weights of {size:,} bytes, which are baked into the "
            f"program: it compiles slowly, holds a copy of them, and never sees them change. {_REMEDY}"
        )


def _wrapped_models(model: nnx.Module) -> Iterator[tuple[str, nnx.Module]]:
    """The models without adapters in a user's module: those with a table of tokens, or like one that has some."""
    if type(model).__module__.startswith("jaxmp."):
        return
    children = {str(name): child for name, child in nnx.iter_children(model) if isinstance(child, nnx.Module)}
    for name, child in children.items():
        has_table = any(isinstance(part, _TABLES) for path, part in nnx.iter_modules(child) if path)
        has_adapted_twin = any(type(other) is type(child) and adapters_of(other) for other in children.values())
        is_layer = type(child).__module__.startswith("jaxmp.nn.")
        if adapters_of(child):  # it may be a container, with the policy beside another model
            yield from ((f"{name}.{path}", inner) for path, inner in _wrapped_models(child))
        elif not is_layer and (has_table or has_adapted_twin):
            yield name, child


def _has_dropout(model: nnx.Module) -> bool:
    return any(isinstance(part, Dropout | nnx.Dropout) and part.rate > 0 for _, part in nnx.iter_modules(model))
