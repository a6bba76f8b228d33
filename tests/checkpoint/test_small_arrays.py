"""Small arrays move whole, and large ones a layer at a time. Tiny models have only the first kind."""

import jax
import numpy as np
import pytest
from flax import nnx

import jaxmp
from tests.helpers import TINY_LLAMA, arrays, assert_same_bits, compilations, mesh, share, stored, tiny
from tests.marks import first_is_quick

CONFIG = TINY_LLAMA.replace(num_layers=3)


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    jaxmp.save(tiny(CONFIG), folder := tmp_path_factory.mktemp("small") / "model")
    return folder


@pytest.mark.parametrize(
    ("shape", "dtype"),
    first_is_quick(("2x4", "bfloat16"), ("1x1", "float32"), ("1x7", "float32"), ("stage=2,model=3", "float16")),
)
def test_both_ways_give_the_same_arrays_in_the_same_places(shape, dtype, folder, monkeypatch):
    def loaded():
        model = jaxmp.load(folder, mesh=mesh(shape), fsdp=True, param_dtype=dtype)
        assert_same_bits(arrays(model), {path: values.astype(dtype) for path, values in stored(folder).items()})
        return jax.tree.leaves(nnx.state(model, nnx.Param))

    at_once = loaded()
    monkeypatch.setattr("jaxmp.checkpoint.weights._MOST_BYTES_AT_ONCE", 0)
    for ours, by_layer in zip(at_once, loaded(), strict=True):
        assert ours.sharding.is_equivalent_to(by_layer.sharding, ours.ndim)
        assert np.array_equal(ours, by_layer)  # with any padding
    assert share(max(at_once, key=np.size)) <= 1 / max(mesh(shape).shape.values())


def test_small_arrays_need_no_program(folder):
    arrays(jaxmp.load(folder, mesh=mesh("1x2")))
    with compilations() as seen:
        arrays(jaxmp.load(folder, mesh=mesh("1x2"), param_dtype="float16"))
    assert not seen
