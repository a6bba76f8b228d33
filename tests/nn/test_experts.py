"""The mixture-of-experts layer, against every expert applied to every token."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx

import jaxmp
from jaxmp import nn
from jaxmp.kernels.grouped_matmul.api import grouped_matmul
from jaxmp.kernels.grouped_matmul.groups import Groups
from jaxmp.sharding.placement import Placement
from tests.helpers import assert_close, share

SIZE, WIDTH = 24, 10


def build(experts, per_token, rngs, **options):
    init = nnx.initializers.normal(0.3)
    return nn.MixtureOfExperts(
        SIZE, WIDTH, experts=experts, experts_per_token=per_token, init=init, rngs=rngs, **options
    )


@functools.cache
def _first_weights(experts, per_token):
    return jaxmp.init(functools.partial(build, experts, per_token))


def layer_on(sizes, experts=8, per_token=2, **options):
    return jaxmp.shard(nnx.clone(_first_weights(experts, per_token)), jaxmp.make_mesh(**sizes), **options)


def inputs(shape=(5, 23), crowded=False):
    """When `crowded`, the tokens are so alike that they all choose the same experts."""
    noise = np.random.default_rng(0).normal(size=(*shape, SIZE)).astype(np.float32)
    return 1 + noise / 1000 if crowded else noise


def every_expert(weights, x, per_token):
    probabilities = jax.nn.softmax(x @ weights["router"]["weight"].T)
    least = jnp.sort(jax.lax.stop_gradient(probabilities))[..., -per_token, None]
    chosen = jnp.where(probabilities >= least, probabilities, 0)
    gate, up, down = (weights["experts"][name]["weight"] for name in ("gate", "up", "down"))
    hidden = jax.nn.silu(jnp.einsum("bsd,efd->bsef", x, gate)) * jnp.einsum("bsd,efd->bsef", x, up)
    return jnp.einsum("bse,bsef,edf->bsd", chosen / chosen.sum(-1, keepdims=True), hidden, down)


def with_gradients(function):
    def loss(weights, x):
        y = function(weights, x)
        return jnp.sin(y).sum(), y

    return jax.jit(jax.grad(loss, (0, 1), has_aux=True))


@pytest.mark.parametrize(
    ("sizes", "experts", "per_token", "options"),
    [
        ({}, 8, 2, {}),
        ({"expert": 3, "data": 2}, 8, 2, {"fsdp": True}),
        pytest.param({"expert": 2, "model": 4}, 5, 3, {}, marks=pytest.mark.slow),
        pytest.param({"expert": 2, "model": 2}, 8, 2, {"rules": {"seq": "model"}}, marks=pytest.mark.slow),
        pytest.param({"expert": 8}, 3, 1, {}, marks=pytest.mark.slow),
        pytest.param({"data": 2, "model": 4}, 8, 2, {"rules": {"experts": "model"}}, marks=pytest.mark.slow),
    ],
)
def test_no_token_is_dropped_on_any_mesh_or_load(sizes, experts, per_token, options):
    layer = layer_on(sizes, experts, per_token, **options)
    graphdef, state = nnx.split(layer)
    placement = jaxmp.nn.setup.placement_of(layer)
    ours = with_gradients(lambda state, x: placement.settle(nnx.merge(graphdef, state)(x), (None,) * 3))
    theirs = with_gradients(functools.partial(every_expert, per_token=per_token))
    weights = jax.device_get(nnx.to_pure_dict(state))

    for x in inputs(), inputs(crowded=True):
        (d_state, d_x), y = ours(state, x)
        (d_weights, wanted_d_x), wanted = theirs(weights, x)
        assert_close(y, wanted, 1e-5)
        assert_close(d_x, wanted_d_x, 1e-4)
        jax.tree.map(functools.partial(assert_close, atol=1e-3), nnx.to_pure_dict(d_state), d_weights)


@pytest.mark.parametrize("sizes", [[0, 300, 0, 1], [64, 128, 113, 95], [400, 0, 0, 0], [0, 0, 0, 0]])
def test_large_and_small_tiles_cover_each_row_once(sizes):
    rng = np.random.default_rng(0)
    x, weight = rng.normal(size=(400, 3)).astype(np.float32), rng.normal(size=(4, 5, 3)).astype(np.float32)
    y, backward = jax.vjp(lambda *both: grouped_matmul(*both, Groups(jnp.array(sizes), 100, Placement())), x, weight)
    d_x, d_weight = backward(np.ones_like(y))

    owners = np.eye(5, 4)[np.repeat(range(5), [*sizes, 400 - sum(sizes)])]
    assert_close(y, np.einsum("re,ri,eoi->ro", owners, x, weight))
    assert_close(d_x, np.einsum("re,eoi->ri", owners, weight))
    assert_close(d_weight, np.einsum("re,ri,o->eoi", owners, x, np.ones(5)))


def test_the_weights_of_an_expert_that_nobody_chose_are_not_read():
    layer = layer_on({})
    x = inputs((1, 1))
    wanted = layer(x)
    unused = np.setdiff1d(range(8), layer.router(x).experts)
    for linear in layer.experts.gate, layer.experts.up, layer.experts.down:
        linear.weight[...] = linear.weight[...].at[unused].set(np.nan)
    assert_close(layer(x), wanted, 0)


@pytest.mark.parametrize(("sizes", "fraction"), [({"expert": 8}, 1 / 8), ({"expert": 3, "model": 2}, 1 / 6)])
def test_the_experts_are_split(sizes, fraction):
    layer = layer_on(sizes)
    assert [share(linear.weight[...]) for linear in (layer.experts.up, layer.experts.down)] == [fraction] * 2
    assert share(layer.router.weight[...]) == 1


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"per_token": 9}, "cannot use 9 experts: it has only 8"),
        ({"routing": nn.Routing(groups=3)}, "8 experts cannot form 3 equal groups"),
        ({"routing": nn.Routing(groups=8)}, "cannot use 2 experts: it has only 1"),
        ({"routing": nn.Routing(scores="tanh")}, "routing scores 'tanh'"),
        ({"balance_loss": -1}, "balance_loss must be a number"),
    ],
)
def test_impossible_routing_is_refused(options, message):
    with pytest.raises(jaxmp.JaxmpError, match=message):
        jaxmp.init(lambda rngs: build(**{"experts": 8, "per_token": 2} | options, rngs=rngs))
