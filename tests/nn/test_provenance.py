"""A provenance stays with its own model object, and is no part of the model's graph."""

import copy
import pickle
from pathlib import Path

import jax
import numpy as np
import pytest
from flax import nnx

from jaxmp import nn
from jaxmp.nn.provenance import Provenance, Sources, provenance_of, sources_of


class Counting(nnx.Module):
    def __init__(self):
        self.linear = nn.Linear({"embed": 2}, {"embed": 2}, rngs=nnx.Rngs(0))
        self.calls = nnx.Variable(np.int32(0))


def loaded_from(folder):
    model = Counting()
    provenance_of(model).sources = Sources(base=(Path(folder),))
    return model


def test_it_outlives_nnx_jit_and_does_not_make_equal_models_compile_apart():
    traces = []

    @nnx.jit
    def count(model):
        traces.append(None)
        model.calls[...] += 1
        model.added = nnx.Variable(1.0)  # so that NNX rebuilds the caller's object

    models = {"a": loaded_from("a"), "b": loaded_from("b")}
    for folder, model in models.items():
        count(model)
        assert model.calls[...] == model.added[...] == 1
        assert sources_of(model).paths == (Path(folder),)
    count(Counting())
    assert len(traces) == 1


@pytest.mark.parametrize(
    "duplicate",
    [
        copy.copy,
        copy.deepcopy,
        nnx.clone,
        lambda model: pickle.loads(pickle.dumps(model)),
        lambda model: jax.tree.map(np.copy, model),
    ],
    ids=["copy", "deepcopy", "clone", "pickle", "tree_map"],
)
def test_a_copy_works_and_starts_with_an_empty_one(duplicate):
    model = loaded_from("a")
    twin = duplicate(model)
    assert np.array_equal(twin.linear.weight[...], model.linear.weight[...])
    assert provenance_of(twin) == Provenance()
    provenance_of(twin).runs.add(Path("run"))
    assert provenance_of(model) == Provenance(sources=Sources(base=(Path("a"),)))


def test_a_wrapper_knows_the_sources_of_the_models_inside_it():
    assert sources_of(nnx.List([loaded_from("a"), Counting(), loaded_from("b")])).base == (Path("a"), Path("b"))
