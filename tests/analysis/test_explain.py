import json
import re

import jax
from flax import nnx

import jaxmp
from jaxmp import nn
from jaxmp.cli.main import main
from jaxmp.nn.setup import Setup, set_setup
from tests.helpers import TINY_LLAMA, mesh, run, tiny


def test_it_says_what_the_devices_really_hold():
    model = tiny(TINY_LLAMA, "1x8")
    found = jaxmp.explain(model)
    assert found.bytes_per_device == sum(
        x.addressable_shards[0].data.nbytes for x in jax.tree.leaves(nnx.state(model, nnx.Param))
    )
    rows = {row.path: row for row in found.parameters}
    query = rows["layers.*.attention.query.weight"]
    assert (query.count, query.shape, query.axes) == (2, (12, 4, 48), ("heads", "head_dim", "embed"))
    assert query.placement == ((), (), ("model",)) and query.bytes_per_device == query.bytes // 8
    assert "6 devices compute up to 2 each, 1.33x" in query.note and "all-to-all" in query.note
    assert "repeated to 12" in rows["layers.*.attention.key.weight"].note and not rows["norm.weight"].note
    assert (
        "stored with padding, as 255"
        in {row.path: row for row in jaxmp.explain(tiny(TINY_LLAMA, "1x5")).parameters}["head.weight"].note
    )
    for shown in (str(found), found._repr_html_()):
        assert all(words in shown for words in ("CPU 7", "model 7", "query.weight (x2)", "embed over model"))


def test_a_list_of_layers_is_folded_and_names_are_escaped():
    class Mine(nnx.Module):
        def __init__(self, rngs):
            self.blocks = nnx.List(
                [nn.Linear({"embed": 4}, {"mlp": size}, bias=False, rngs=rngs) for size in (8, 8, 8, 6)]
            )
            self.named = nnx.Dict({"<b>": nnx.Linear(4, 4, use_bias=False, rngs=rngs)})

    found = jaxmp.explain(jaxmp.init(Mine, mesh=mesh("2x2"), fsdp=True))
    assert [(row.path, row.count, row.bytes_per_device) for row in found.parameters] == [
        ("blocks.*.weight", 3, 96),
        ("blocks.*.weight", 1, 24),
        ("named.<b>.kernel", 1, 32),
    ]
    assert "<b>" not in found._repr_html_() and jaxmp.explain(Mine(nnx.Rngs(0))).bytes_per_device == 544


def test_the_groups_of_a_mixed_stack_are_listed_with_their_layers():
    def narrow(rngs):
        return nn.MLP(8, 4, rngs=rngs)

    def wide(rngs):
        return nn.MLP(8, 16, rngs=rngs)

    def wider(rngs):
        return nn.MLP(8, 32, rngs=rngs)

    class Mixed(nnx.Module):
        def __init__(self, rngs):
            self.layers = nn.Stack.mixed([narrow, wide, narrow, narrow, narrow, wider, wide], rngs=rngs)

    model = jaxmp.init(Mixed, mesh=mesh("1x2"))
    found = jaxmp.explain(model)
    assert [(row.path, row.count, row.shape) for row in found.parameters if row.path.endswith("up.weight")] == [
        ("layers.{0,2-4}.up.weight", 4, (4, 8)),
        ("layers.{1,6}.up.weight", 2, (16, 8)),
        ("layers.5.up.weight", 1, (32, 8)),
    ]
    assert found.bytes == sum(x.nbytes for x in jax.tree.leaves(nnx.state(model, nnx.Param)))


def test_the_picture_of_a_mesh_has_a_row_for_each_place_off_the_model_axis():
    devices = mesh("2x4").devices.reshape(2, 2, 2)
    model = nnx.Linear(4, 4, rngs=nnx.Rngs(0))
    set_setup(model, Setup().on_mesh(jax.sharding.Mesh(devices, ("data", "model", "expert"))))
    found = jaxmp.explain(model)
    ids = [[int(name.split()[-1]) for name in row] for row in found.devices]
    assert ids == [[0, 2], [1, 3], [4, 6], [5, 7]]
    assert re.search(r"data 1, expert 0 \| \w+ 4 +\| \w+ 6", str(found))


def test_the_command_needs_neither_weights_nor_devices():
    found = json.loads(
        run(main, "explain", "--model", "llama-2-70b", "--mesh", "data=8,model=8", "--fsdp", "--json").stdout
    )
    assert found["bytes"] == 4 * 68_976_648_192 and found["bytes_per_device"] < 1.001 * found["bytes"] / 64
