"""A CPU's short reductions give the long ones' results, and leave a sharded array where it is."""

from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import nnx
from jax.sharding import NamedSharding

from jaxmp.analysis.collectives import collectives_of
from jaxmp.kernels.reductions import reduce_along
from jaxmp.sharding.placement import Placement
from tests.helpers import TINY_LLAMA, assert_close, mean_loss, mesh, random_ids, tiny

pytestmark = pytest.mark.skipif(jax.default_backend() != "cpu", reason="other devices reduce in one step")


@pytest.mark.parametrize(
    ("reduction", "shape", "dim", "is_shortened"),
    [("sum", (3, 1024), 1, True), ("max", (3, 1024), 1, True), ("sum", (64, 3), 0, True), ("sum", (3, 768), 1, False)],
)
def test_only_the_results_cross_between_devices(reduction, shape, dim, is_shortened):
    two = mesh("1x2")
    values = np.random.default_rng(0).integers(-999, 999, shape).astype(np.float32)  # so that any order is exact
    x = jax.device_put(values, NamedSharding(two, jax.P(*[None] * dim, "model")))
    lowered = jax.jit(partial(reduce_along, Placement(two), getattr(jnp, reduction), dim=dim)).lower(x)
    program = lowered.compile()
    assert (program(x) == getattr(np, reduction)(values, dim)).all()
    assert ("optimization_barrier" in lowered.as_text()) == is_shortened
    assert [(each.kind, tuple(each.shape)) for each in collectives_of(program, two)] == [("all-reduce", (3,))]


@pytest.mark.slow
def test_a_vocabulary_that_is_shortened_gives_optaxs_loss_and_gradients():
    config = TINY_LLAMA.replace(num_layers=1, vocab_size=1024)
    ids = random_ids((2, 9), 1024)
    batch = {"input_ids": ids, "labels": ids}

    def whole(model):
        return optax.softmax_cross_entropy_with_integer_labels(model(ids).logits[:, :-1], ids[:, 1:]).mean()

    wanted = nnx.jit(nnx.value_and_grad(whole))(tiny(config))
    found = nnx.jit(nnx.value_and_grad(lambda model: mean_loss(model, batch)))(tiny(config, "2x2"))
    jax.tree.map(partial(assert_close, atol=1e-5), found, wanted)
