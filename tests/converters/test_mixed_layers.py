"""Importing and exporting a model whose layers differ, against the same model in PyTorch."""

import re
from dataclasses import dataclass

import pytest
from flax import nnx

import jaxmp
from jaxmp import nn
from jaxmp.converters import names
from jaxmp.converters.entries import Part, expand
from jaxmp.converters.names.dialect import Dialect
from jaxmp.converters.names.table import Fused, Tied, layer
from jaxmp.data.files import write_json
from jaxmp.models.config import Config
from tests.helpers import assert_close, assert_same_bits, convert, random_ids, stored
from tests.oracles import to_numpy, torch, torch_weights

safetensors = pytest.importorskip("safetensors.torch")

IDS = random_ids((2, 5), 60)
# Each kind of block is missing from a layer that comes before one of its own.
GATED = [False, True, True, False, True]
SETTINGS = {"model_type": "mixed", "vocab_size": 60, "hidden_size": 8, "num_layers": len(GATED), "num_heads": 1}


class PlainBlock(nnx.Module):
    def __init__(self, rngs):
        self.plain = nn.MLP(8, 12, activation="relu", rngs=rngs)

    def __call__(self, x):
        return x + self.plain(x)


class GatedBlock(nnx.Module):
    def __init__(self, rngs):
        self.gated = nn.MLP(8, 20, activation="silu", gated=True, bias=False, rngs=rngs)

    def __call__(self, x):
        return x + self.gated(x)


class Mixed(nnx.Module):
    def __init__(self, rngs):
        self.embedding = nn.Embedding(60, 8, rngs=rngs)
        self.layers = nn.Stack.mixed([GatedBlock if gated else PlainBlock for gated in GATED], rngs=rngs)

    def __call__(self, ids):
        return self.layers(self.embedding(ids))


@dataclass(frozen=True, kw_only=True)
class MixedConfig(Config):
    architecture = "mixed"

    def build(self, rngs):
        return Mixed(rngs)


class HubMixed(Dialect):
    title = "Mixed"
    config_type = MixedConfig
    model_types = ("mixed",)
    fields = {name: name for name in SETTINGS if name != "model_type"}
    names = {
        "table": "embedding",
        **layer("h.{}.", {"fc1": "plain.up", "fc2": "plain.down"}),
        **layer("h.{}.", {"gate_up": Fused(("gated.gate", "gated.up")), "down": "gated.down"}),
    }


class ShardedMixed(HubMixed):
    layout = "megatron"
    target = "sat"

    def matches(self, shards):
        return True


@pytest.fixture(autouse=True)
def dialects(monkeypatch):
    monkeypatch.setattr(names, "DIALECTS", (HubMixed(), ShardedMixed()))


def random_weights():
    plain = {"fc1.weight": (12, 8), "fc1.bias": (12,), "fc2.weight": (8, 12), "fc2.bias": (8,)}
    gated = {"gate_up.weight": (40, 8), "down.weight": (8, 20)}
    shapes = {"table.weight": (60, 8)}
    for number, is_gated in enumerate(GATED):
        shapes |= {f"h.{number}.{name}": shape for name, shape in (gated if is_gated else plain).items()}
    torch.manual_seed(0)
    return {name: 0.3 * torch.randn(shape) for name, shape in shapes.items()}


def in_pytorch(weights):
    def linear(name, x):
        return torch.nn.functional.linear(x, weights[f"{name}.weight"], weights.get(f"{name}.bias"))

    x = weights["table.weight"][torch.tensor(IDS)]
    for number, is_gated in enumerate(GATED):
        if is_gated:
            gate, up = linear(f"h.{number}.gate_up", x).chunk(2, -1)
            x = x + linear(f"h.{number}.down", torch.nn.functional.silu(gate) * up)
        else:
            x = x + linear(f"h.{number}.fc2", linear(f"h.{number}.fc1", x).relu())
    return x


def write_folder(folder, weights):
    folder.mkdir()
    safetensors.save_file(weights, folder / "model.safetensors")
    write_json(folder / "config.json", SETTINGS)
    return folder


def as_arrays(tensors):
    return {name: to_numpy(tensor) for name, tensor in tensors.items()}


@pytest.fixture
def source(tmp_path):
    return write_folder(tmp_path / "source", random_weights())


def test_import_and_export(source, tmp_path):
    assert_close(jaxmp.load(source)(IDS), in_pytorch(random_weights()))
    convert(source, tmp_path / "out", "--to", "hf")
    exported = safetensors.load_file(tmp_path / "out" / "model.safetensors")
    assert_same_bits(as_arrays(exported), as_arrays(random_weights()))


def test_shards(source, tmp_path):
    convert(source, tmp_path / "out", "--to", "sat", "--mp", 4)
    last, whole = torch_weights(tmp_path / "out" / "1" / "mp_rank_03_model_states.pt"), as_arrays(random_weights())
    assert (last["h.3.fc1.weight"] == whole["h.3.fc1.weight"][9:]).all()
    assert (last["h.4.down.weight"] == whole["h.4.down.weight"][:, 15:]).all()
    assert_same_bits(stored(tmp_path / "out"), stored(source))


@pytest.mark.parametrize(("count", "size"), [(3, 20), (5, 12)])
def test_a_split_must_divide_every_kind_of_layer(count, size, source, tmp_path):
    output = convert(source, tmp_path / "out", "--to", "sat", "--mp", count, code=1).output
    assert f"{size} MLP units do not divide by {count}. Use --mp 1, 2, 4." in output


def test_a_weight_in_the_wrong_kind_of_layer_is_named(tmp_path):
    weights = random_weights()
    weights["h.3.down.weight"] = weights.pop("h.4.down.weight")
    output = convert(write_folder(tmp_path / "source", weights), tmp_path / "out", code=1).output
    assert re.search(r"missing: h\.4\.down\.weight; left over: h\.3\.down\.weight", output), output


def test_a_peft_adapter_on_one_kind_of_layer(source, tmp_path):
    weights, lora = random_weights(), {}
    for module in (f"h.{number}.down" for number, is_gated in enumerate(GATED) if is_gated):
        a, b = 0.3 * torch.randn(2, 20), 0.3 * torch.randn(8, 2)
        lora |= {f"base_model.model.{module}.lora_A.weight": a, f"base_model.model.{module}.lora_B.weight": b}
        weights[f"{module}.weight"] += 3 * b @ a
    adapter = tmp_path / "adapter"
    adapter.mkdir()
    safetensors.save_file(lora, adapter / "adapter_model.safetensors")
    write_json(adapter / "adapter_config.json", {"peft_type": "LORA", "r": 2, "lora_alpha": 6})

    assert_close(jaxmp.load(source, adapter=adapter)(IDS), in_pytorch(weights))
    convert(source, tmp_path / "merged", "--adapter", adapter, "--to", "hf")
    assert_close(in_pytorch(safetensors.load_file(tmp_path / "merged" / "model.safetensors")), in_pytorch(weights))
    convert(source, tmp_path / "again", "--adapter", adapter, "--to", "peft")
    again = safetensors.load_file(tmp_path / "again" / "adapter_model.safetensors")
    assert_same_bits(as_arrays(again), as_arrays(lora))


def test_a_row_applies_to_the_layers_that_have_all_of_its_modules():
    modules = ["0.up", "1.up", "1.gate", "1.twin", "10.experts.0", "10.experts.1"]
    paths = [f"params.layers.{module}.weight" for module in modules]
    table = {"fused": Fused(("up", "gate")), "twin": Tied("up", "twin"), "e{}": "experts.{}"}
    entries = expand(layer("h.{}.", table), {path: Part(path, (2, 2), ("mlp", "embed")) for path in paths})
    assert [(entry.name, [part.path for part in entry.parts], entry.copy) for entry in entries] == [
        ("h.1.fused.weight", paths[1:3], False),
        ("h.0.twin.weight", [paths[0]], True),
        ("h.1.twin.weight", [paths[3]], False),
        ("h.10.e0.weight", [paths[4]], False),
        ("h.10.e1.weight", [paths[5]], False),
    ]
