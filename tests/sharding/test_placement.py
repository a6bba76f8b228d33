"""Meshes with more than two axes, and rules that name several mesh axes."""

import jax
import numpy as np
import optax
import pytest
from flax import nnx

import jaxmp
from jaxmp import JaxmpError, nn
from jaxmp.kernels.top_k import top_k
from jaxmp.nn.setup import placement_of
from jaxmp.sharding.mesh import as_mesh
from jaxmp.sharding.placement import Placement
from tests.helpers import TINY_LLAMA, arrays, assert_close, mesh, random_ids, share, tiny

EXPERT_RULES = {"experts": ("expert", "model")}
X = np.random.default_rng(0).normal(size=(16, 32)).astype(np.float32)


@pytest.fixture(scope="module")
def cube():
    mesh("2x4")
    return jax.make_mesh((2, 2, 2), ("data", "expert", "model"))


class Experts(nnx.Module):
    def __init__(self, rngs, count=8):
        self.weight = nn.param([("experts", count), (None, 32), ("embed", 32)], nnx.initializers.normal(0.2), rngs=rngs)

    def __call__(self, x):
        each = jax.numpy.einsum("bi,eoi->beo", x, nn.read(self, self.weight))
        return jax.nn.relu(nn.constrain(self, each, ("batch", "experts", None))).sum(1)


def output_and_flops(model):
    """The flops are those of one device."""
    graphdef, state = nnx.split(model)
    compiled = jax.jit(lambda state: nnx.merge(graphdef, state)(X)).lower(state).compile()
    return compiled(state), compiled.cost_analysis()["flops"]


@pytest.mark.parametrize(
    ("shape", "axes", "over_data", "spec"),
    [
        ((8, 6), ("experts", "embed"), False, (("expert", "model"),)),
        ((8, 6), ("experts", "embed"), True, (("expert", "model", "data"),)),
        ((6, 6), ("experts", "embed"), False, ("expert", "model")),  # what does not divide goes to another dimension
        ((3, 5), ("experts", "embed"), True, ()),
        ((8, 8), ("mlp", "experts"), False, ("model", "expert")),  # the first to ask gets a mesh axis
        ((8,), ("embed",), False, ()),
    ],
)
def test_storage_under_a_rule_with_two_mesh_axes(shape, axes, over_data, spec, cube):
    placement = Placement(cube).with_rules(EXPERT_RULES)
    assert placement.storage(shape, axes, over_data=over_data).spec == jax.P(*spec)


def test_only_fsdps_split_is_undone_on_three_axes(cube):
    placement = placement_of(jaxmp.init(Experts, mesh=cube, rules=EXPERT_RULES, fsdp=True))
    axes = ("experts", "embed")
    stored = jax.device_put(X, placement.storage(X.shape, axes, over_data=True))
    assert (share(stored), share(jax.jit(lambda x: placement.gathered(x, axes))(stored))) == (1 / 8, 1 / 4)


@pytest.mark.parametrize(("count", "busiest"), [(8, 2), (7, 2)])
def test_two_mesh_axes_share_the_weights_and_the_work(count, busiest, cube):
    def build(rngs):
        return Experts(rngs, count)

    wanted, all_flops = output_and_flops(jaxmp.init(build, rules={"experts": None}))
    model = jaxmp.init(build, mesh=cube, rules=EXPERT_RULES)
    found, flops = output_and_flops(model)
    assert_close(found, wanted, 1e-5)
    assert share(model.weight[...]) == 1 / 4
    assert flops / all_flops == pytest.approx(busiest / count / 2, rel=0.2)  # `data` halves the batch


def test_a_model_keeps_its_rules_on_a_mesh_that_lacks_one_of_their_axes(cube):
    model = jaxmp.init(Experts, mesh=cube, rules=EXPERT_RULES)
    assert share(jaxmp.shard(model, mesh("1x2")).weight[...]) == 1 / 2
    assert share(jaxmp.shard(model, cube).weight[...]) == 1 / 4
    assert share(jaxmp.shard(model, cube, rules={"experts": "model"}).weight[...]) == 1 / 2


@pytest.mark.slow
def test_a_language_model_trains_and_generates_the_same_on_three_axes(cube):
    config = TINY_LLAMA.replace(num_layers=1)
    ids = random_ids((4, 6))

    def run(model):
        tokens = jaxmp.generate(model, ids, max_new_tokens=4, num_beams=2).ids
        loss = jaxmp.train_step(model, optax.sgd(0.1))({"input_ids": ids, "labels": ids})["loss"]
        return tokens.tolist(), loss, arrays(model)

    rules = dict.fromkeys(("heads", "kv_heads", "mlp", "vocab"), ("expert", "model"))
    model = jaxmp.shard(tiny(config), cube, fsdp=True, rules=rules)
    tokens, loss, weights = run(model)
    wanted_tokens, wanted_loss, wanted_weights = run(tiny(config))
    assert tokens == wanted_tokens
    assert_close(loss, wanted_loss)
    jax.tree.map(assert_close, weights, wanted_weights)
    block = model.layers.block
    assert share(block.attention.query.weight[...]) == share(block.mlp.up.weight[...]) == 1 / 8


@pytest.mark.parametrize("rules", [{"vocab": ("data", "model")}, {"batch": ("data", "expert")}], ids=str)
def test_top_k_under_rules_with_two_mesh_axes(rules, cube):
    placement = Placement(as_mesh(cube)).with_rules(rules)
    scores = np.random.default_rng(0).normal(size=(4, 2, 37)).astype(np.float32)
    _, ids = jax.jit(lambda scores: top_k(placement, scores, 5))(scores)
    assert ids.tolist() == np.argsort(-scores)[..., :5].tolist()


def test_mistakes_in_rules(cube):
    with pytest.raises(JaxmpError, match=r"Unknown mesh axis 'ring'\. Known: context, data, expert, model, stage"):
        jaxmp.init(Experts, mesh=mesh("1x2"), rules={"experts": "ring"})
    with pytest.raises(JaxmpError, match="Did you mean 'expert'"):
        jaxmp.init(Experts, mesh=cube, rules={"experts": ("experts", "model")})
    with pytest.raises(JaxmpError, match="names a mesh axis twice"):
        jaxmp.init(Experts, mesh=cube, rules={"experts": ("model", "model")})
