"""A `Stack` of blocks that differ, and that return more than their activations, against a plain list of them."""

from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import nnx

import jaxmp
from jaxmp import JaxmpError, nn
from jaxmp.nn.adapters import adapters_of, describe_adapters
from jaxmp.nn.attention.layer import CrossAttention
from jaxmp.nn.paths import places
from tests.helpers import TINY_LLAMA, arrays, assert_close, assert_same_bits, mesh, random_ids, share

X = np.random.default_rng(0).normal(size=(4, 3, 8)).astype(np.float32)
INIT = nnx.initializers.normal(0.15)


class Plain(nnx.Module):
    def __init__(self, rngs):
        self.mlp = nn.MLP(8, 12, init=INIT, rngs=rngs)

    def __call__(self, x):
        return x + self.mlp(x)


class Reporting(nnx.Module):
    def __init__(self, rngs):
        self.mlp = nn.MLP(8, 20, gated=True, init=INIT, rngs=rngs)

    def __call__(self, x):
        update = self.mlp(x)
        return x + update, {"size": jnp.square(update).mean()}


KINDS = [Plain, Reporting, Reporting, Plain, Reporting]


class Mixed(nnx.Module):
    def __init__(self, rngs):
        self.layers = nn.Stack.mixed(KINDS, rngs=rngs)

    def __call__(self, x):
        x, extras = self.layers(x)
        return x, extras["size"]


class Listed(nnx.Module):
    def __init__(self, rngs):
        self.layers = nnx.List([kind(rngs) for kind in KINDS])

    def __call__(self, x):
        sizes = []
        for layer in self.layers:
            x = layer(x)
            if isinstance(layer, Reporting):
                x, extras = x
                sizes.append(extras["size"])
        return x, jnp.stack(sizes)


def loss_fn(model, batch):
    x, sizes = model(batch["x"])
    return jnp.square(x).mean() + sizes @ jnp.arange(1.0, 4), 1


@pytest.fixture(scope="module")
def listed(tmp_path_factory):
    """The folder of a list's first weights, its outputs, and its weights after a step."""
    folder, model = tmp_path_factory.mktemp("listed") / "model", jaxmp.init(Listed)
    jaxmp.save(model, folder)
    outputs = model(X)
    jaxmp.train_step(model, optax.sgd(0.01), loss_fn)({"x": X})
    return folder, outputs, arrays(model)


def test_it_gives_a_lists_outputs_from_a_lists_checkpoint(listed):
    folder, (x, sizes), _ = listed
    model = jaxmp.restore(Mixed, folder)
    for outputs in (model(X), nnx.jit(Mixed.__call__)(model, X)):
        assert_close(outputs[0], x)
        assert_close(outputs[1], sizes)


@pytest.mark.parametrize(("runner", "remat"), [("scanned", False), ("unrolled", True)])
def test_it_trains_as_a_list_does_and_resumes(runner, remat, listed, tmp_path):
    folder, _, wanted = listed
    model = jaxmp.restore(Mixed, folder, mesh=mesh("2x2"), fsdp=True, remat=remat)
    step = jaxmp.train_step(model, optax.sgd(0.01, momentum=0.9), loss_fn, runner=runner)
    step({"x": X})
    assert all(share(block.mlp.up.weight[...]) == 1 / 4 for block, _ in model.layers.groups())
    assert sorted(arrays(model)) == sorted(wanted)
    for path, value in arrays(model).items():
        assert_close(value, wanted[path])

    step.save(tmp_path / "step")
    again = jaxmp.train_step(jaxmp.init(Listed), optax.sgd(0.01, momentum=0.9), loss_fn)
    again.restore(tmp_path / "step")
    assert_same_bits(arrays(again.model), arrays(model))


@pytest.mark.slow
def test_lora_reaches_every_group_that_has_its_target(listed, tmp_path):
    model = jaxmp.add_lora(jaxmp.restore(Mixed, listed[0]), 2, targets=["up", "gate"])
    adapted = {path.removesuffix(".lora.a") for path in arrays(model) if path.endswith(".lora.a")}
    gates = {f"params.layers.{n}.mlp.gate" for n in (1, 2, 4)}
    assert adapted == gates | {f"params.layers.{n}.mlp.up" for n in range(5)}
    before = arrays(model)
    jaxmp.train_step(model, optax.sgd(0.01), loss_fn)({"x": X})
    moved = {path for path, value in arrays(model).items() if not np.array_equal(value, before[path])}
    assert moved == {f"{path}.lora.b" for path in adapted}

    jaxmp.save(model, tmp_path / "adapter", adapter_only=True)
    again = jaxmp.restore(Mixed, listed[0], adapter=tmp_path / "adapter")
    assert_close(jaxmp.merge_lora(again)(X)[0], model(X)[0])


def test_a_path_that_two_groups_share_is_visited_for_each_and_described_once(listed):
    model = jaxmp.add_lora(jaxmp.restore(Mixed, listed[0]), 2, targets="up")
    path = "layers.*.mlp.up.lora"
    assert [node.b.shape for place, node in places(model) if place == path] == [(2, 12, 2), (3, 20, 2)]
    assert list(adapters_of(model)) == [path]
    assert describe_adapters(model) == {
        "adapters": {path: {"rank": 2, "alpha": 4.0, "dropout": 0.0}},
        "trained": [f"{path}.a", f"{path}.b"],
    }
    assert not adapters_of(jaxmp.merge_lora(model))


def test_a_prefix_reaches_only_the_self_attention_of_each_group():
    class Attending(nnx.Module):
        def __init__(self, kind, rngs):
            self.attention = kind(8, 2, rngs=rngs)
            self.cross_attention = nn.Attention(8, 2, rngs=rngs)  # known by its name alone

    def build(rngs):
        return nn.Stack.mixed([partial(Attending, nn.Attention), partial(Attending, CrossAttention)], rngs=rngs)

    stack = jaxmp.add_prefix(build(nnx.Rngs(0)), 3)
    (first, _), (second, _) = stack.groups()
    assert first.attention.prefix.keys.shape == (1, 2, 3, 4)
    assert second.attention.prefix is first.cross_attention.prefix is second.cross_attention.prefix is None
    with pytest.raises(JaxmpError, match="has a prefix already"):
        jaxmp.add_prefix(stack)


def test_truncating_keeps_the_first_layers():
    model = jaxmp.init(Mixed)
    before = arrays(model)
    for count in (4, 1):
        model.layers.truncate(count)
        assert_same_bits(arrays(model), {path: x for path, x in before.items() if int(path.split(".")[2]) < count})


@pytest.mark.slow
def test_a_model_in_groups_generates_the_same_tokens(tmp_path):
    config = TINY_LLAMA.replace(num_layers=3)

    def in_groups(rngs):
        model = config.build(rngs)
        graphdef, state = nnx.graphdef(model.layers.block), jax.tree.map(lambda x: x[0], nnx.state(model.layers.block))

        def block():
            return lambda _: nnx.merge(graphdef, jax.tree.map(jnp.copy, state))

        first, second = block(), block()
        model.layers = nn.Stack.mixed([first, second, first], rngs=rngs)
        return model

    jaxmp.save(whole := jaxmp.init(config.build), tmp_path / "model")
    ids = random_ids((2, 5))
    ours = jaxmp.generate(jaxmp.restore(in_groups, tmp_path / "model", mesh=mesh("1x2")), ids, max_new_tokens=6)
    assert ours.ids.tolist() == jaxmp.generate(whole, ids, max_new_tokens=6).ids.tolist()


def test_mistakes():
    class Three(Plain):
        def __call__(self, x):
            return x, x, x

    with pytest.raises(JaxmpError, match="a function for each layer"):
        nn.Stack.mixed([], rngs=nnx.Rngs(0))
    with pytest.raises(JaxmpError, match="returned 3 values"):
        nn.Stack(Three, 2, rngs=nnx.Rngs(0))(X)
