"""A user's own blocks on stages: whatever they take and return, the results are those of one device."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx

import jaxmp
from jaxmp import nn
from jaxmp.errors import JaxmpWarning
from tests.helpers import assert_close, mesh

ROWS = 4  # of the batch, and the length and the width too, so that no argument's shape says what it is
X = np.random.default_rng(0).normal(size=(ROWS, ROWS, ROWS)).astype("f")


class Plain(nnx.Module):
    def __init__(self, rngs):
        self.linear = nn.Linear({"embed": ROWS}, {"mlp": ROWS}, init=nnx.initializers.normal(0.5), rngs=rngs)
        self.scale = nnx.Param(jnp.ones(ROWS))

    def __call__(self, x, by_row, by_feature, name):
        assert name == "not an array"
        # Zero weights, such as padding has, would give NaN.
        scale = self.scale[...] / jnp.linalg.norm(self.scale[...])
        return x + jnp.tanh(self.linear(x)) * by_row[:, None, None] * by_feature * scale


class WithItsOwnShardMap(Plain):
    def __call__(self, x, *args, **kwargs):
        by_model = jax.P(None, None, "model")
        sine = jax.shard_map(jnp.sin, mesh=nn.mesh_of(self), in_specs=by_model, out_specs=by_model, check_vma=False)
        return super().__call__(sine(x), *args, **kwargs)


class WithExtras(Plain):
    def __call__(self, x, *args, **kwargs):
        return super().__call__(x, *args, **kwargs), x.std()


class WithStatistics(Plain):
    def __init__(self, rngs):
        super().__init__(rngs)
        self.norm = nnx.BatchNorm(ROWS, rngs=rngs)

    def __call__(self, x, *args, **kwargs):
        return super().__call__(self.norm(x), *args, **kwargs)


def results(block, sizes):
    stack = jaxmp.init(lambda rngs: nn.Stack(block, 5, rngs=rngs), mesh=mesh(sizes))
    stack.train()

    def loss(stack, x, by_row, by_feature):
        outputs = stack(x, by_row, by_feature=by_feature, name="not an array")
        return sum(jnp.square(output).mean() for output in jax.tree.leaves(outputs))

    value, gradients = nnx.jit(nnx.value_and_grad(loss, argnums=(0, 1, 2, 3)))(stack, X, X[0, 0], X[1, 1])
    trees = gradients[0], nnx.state(stack, nnx.BatchStat)
    return value, gradients[1:], [np.asarray(each[...]) for tree in trees for _, each in nnx.to_flat_state(tree)]


@pytest.mark.parametrize(
    ("block", "sizes"), [(Plain, "stage=3,data=2"), (WithItsOwnShardMap, "stage=2,data=2,model=2")]
)
def test_arguments_are_cut_by_what_they_mean_and_get_their_gradients(block, sizes, recwarn):
    jax.tree.map(assert_close, results(block, sizes), results(block, "1x1"))
    assert not [warning for warning in recwarn if warning.category is JaxmpWarning]


@pytest.mark.parametrize(("block", "reason"), [(WithExtras, "extra outputs"), (WithStatistics, "update state")])
def test_blocks_that_need_the_whole_batch_get_it_with_a_warning(block, reason):
    with pytest.warns(JaxmpWarning, match=f"{reason}.*stages take turns"):
        ours = results(block, "stage=2,data=2")
    jax.tree.map(assert_close, ours, results(block, "1x1"))


def test_outside_jit_the_layers_run_in_their_order():
    def output(sizes):
        return jaxmp.init(lambda rngs: nn.Stack(Plain, 5, rngs=rngs), mesh=mesh(sizes))(
            X, X[0, 0], X[1, 1], "not an array"
        )

    assert_close(output("stage=2"), output("1x1"))
