"""`load` looks its source up once, and builds the model once."""

import dataclasses

import numpy as np
import pytest

import jaxmp
from jaxmp.api import build_model
from jaxmp.converters import resolving, skeleton
from jaxmp.converters.resolving import resolve_source
from jaxmp.converters.source import open_checkpoint, open_resolved
from jaxmp.models import LlamaConfig
from jaxmp.nn.setup import make_setup
from tests.helpers import arrays, assert_same_bits, checkpoint, convert, random_ids, stored

CASE = checkpoint("llama3-meta-mp2")


@pytest.fixture(scope="module")
def folders(tmp_path_factory):
    root = tmp_path_factory.mktemp("sources")
    convert(CASE, root / "ours")
    jaxmp.save(jaxmp.add_lora(jaxmp.load(CASE), 2), root / "adapter", adapter_only=True)
    convert(root / "adapter", root / "peft", "--to", "peft")
    return {"pytorch": CASE, "ours": root / "ours", "adapter": root / "adapter", "peft": root / "peft"}


def calls_of(owner, name, monkeypatch):
    """A list that gains the first argument of each call."""
    calls, original = [], getattr(owner, name)

    def counted(first, *rest, **keywords):
        calls.append(first)
        return original(first, *rest, **keywords)

    monkeypatch.setattr(owner, name, counted)
    return calls


@pytest.mark.parametrize(
    ("source", "adapter", "looked_up"),
    [
        ("pytorch", None, ["pytorch"]),
        ("ours", None, ["ours"]),
        ("adapter", None, ["adapter", "pytorch"]),
        ("peft", None, ["peft", "pytorch"]),
        ("ours", "adapter", ["ours", "adapter"]),
        ("pytorch", "peft", ["pytorch", "peft"]),
    ],
)
def test_one_lookup_of_each_name_and_one_build(source, adapter, looked_up, folders, monkeypatch):
    skeleton._traced.cache_clear()
    builds = calls_of(LlamaConfig, "build", monkeypatch)
    lookups = calls_of(resolving, "locate", monkeypatch)
    model = jaxmp.load(folders[source], adapter=folders.get(adapter))
    assert builds == [model.config]
    assert list(map(str, lookups)) == [str(folders[name]) for name in looked_up]


def test_a_resolved_source_is_frozen_and_opens_without_another_lookup(monkeypatch):
    fields = {"norm_eps": 0.5}
    resolved = resolve_source(CASE, config=fields)
    fields["norm_eps"] = 0.25
    with pytest.raises(dataclasses.FrozenInstanceError):
        resolved.adapter = resolved.base
    monkeypatch.delattr(resolving, "locate")
    assert open_resolved(resolved).config.norm_eps == 0.5


def test_one_opened_checkpoint_builds_separate_models_and_follows_a_change_of_config():
    found = open_checkpoint(CASE)
    narrow = build_model(found, make_setup(None), found.params["params.norm.weight"].dtype)
    wide = build_model(found, make_setup(None), np.dtype(np.float32))
    assert_same_bits(arrays(narrow), stored(CASE))
    assert {array.dtype.name for array in arrays(wide).values()} == {"float32"}
    changed = dataclasses.replace(found, config=found.config.replace(norm_eps=0.5))
    assert changed.blueprint(make_setup(None)).config.norm_eps == 0.5


@pytest.mark.slow
def test_the_tag_of_a_run_holds_when_an_adapter_goes_on_top(folders, tmp_path):
    ids = random_ids((4, 4))
    data = {"input_ids": ids, "labels": ids}
    jaxmp.Trainer(jaxmp.load(CASE), data, out=tmp_path, batch_size=2, steps=2, save_interval=1, progress=False).fit()
    for tag in ("1", "2"):
        assert resolve_source(tmp_path, tag=tag, adapter=folders["peft"]).base.path.name == tag
    model = jaxmp.load(tmp_path, tag="1", adapter=folders["peft"])
    frozen = {path: array for path, array in arrays(model).items() if ".lora." not in path}
    assert_same_bits(frozen, arrays(jaxmp.load(tmp_path, tag="1")))
