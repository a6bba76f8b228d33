"""`dtype="auto"`. A test that needs a GPU with bfloat16 makes the CPU devices report support for it."""

import json
import tomllib
from types import SimpleNamespace

import numpy as np
import pytest

import jaxmp
from jaxmp.cli.main import main
from jaxmp.cli.opening import Pretrained
from jaxmp.dtypes import resolve_dtype
from jaxmp.nn.setup import setup_of
from tests.helpers import TEXTS, checkpoint, logged, run, write_lines

MODEL = checkpoint("llama2-meta-mp2")
CONFIG = jaxmp.models.LlamaConfig(vocab_size=32, hidden_size=8, num_layers=1, num_heads=2, mlp_size=16)


@pytest.fixture
def set_bfloat16_support(monkeypatch):
    return lambda supported: monkeypatch.setattr("jaxmp.dtypes.supports_bfloat16", lambda device: supported)


@pytest.fixture
def loaded_dtypes(monkeypatch):
    """The compute dtype and the parameter dtype of each model that a command has loaded."""
    dtypes = []
    build = Pretrained.build

    def build_and_record(*arguments):
        model = build(*arguments)
        dtypes.append(get_dtypes(model))
        return model

    monkeypatch.setattr(Pretrained, "build", build_and_record)
    return dtypes


@pytest.fixture
def job(tmp_path):
    data = write_lines(tmp_path / "a.jsonl", [{"text": text} for text in TEXTS])
    return ["--task", "lm", "--model", MODEL, "--data", data, "--seq-length", 16, "--mesh", "model=1"]


def get_dtypes(model):
    return setup_of(model).execution.dtype.name, model.embedding.weight.dtype.name


@pytest.mark.parametrize(
    ("capabilities", "expected"),
    [
        (["8.0"], "bfloat16"),
        (["9.0", "10.0", "12.0"], "bfloat16"),
        (["7.5"], "float32"),
        (["8.6", "7.0"], "float32"),
        (["gfx90a"], "float32"),
        ([None], "float32"),
    ],
)
def test_auto_is_bfloat16_if_every_device_supports_it(capabilities, expected):
    devices = [SimpleNamespace(compute_capability=capability) for capability in capabilities]
    assert resolve_dtype("auto", devices).name == expected
    assert resolve_dtype(np.dtype("float16"), devices).name == "float16"


def test_an_unknown_dtype_suggests_auto():
    with pytest.raises(jaxmp.JaxmpError, match="'auto'"):
        jaxmp.init(CONFIG.build, dtype="atuo")


@pytest.mark.parametrize(("supported", "expected"), [(True, "bfloat16"), (False, "float32")])
def test_python_accepts_auto_and_defaults_to_float32(set_bfloat16_support, supported, expected, tmp_path):
    set_bfloat16_support(supported)
    model = jaxmp.init(CONFIG.build)
    assert get_dtypes(model) == ("float32", "float32")
    jaxmp.save(model, tmp_path / "model")
    for model in (
        jaxmp.init(CONFIG.build, dtype="auto"),
        jaxmp.load(tmp_path / "model", dtype="auto"),
        jaxmp.restore(CONFIG.build, tmp_path / "model", dtype="auto"),
    ):
        assert get_dtypes(model) == (expected, "float32")


def test_commands_store_frozen_weights_in_the_resolved_dtype(
    set_bfloat16_support, loaded_dtypes, job, tmp_path, monkeypatch
):
    set_bfloat16_support(True)
    monkeypatch.setattr("jaxmp.tasks.base.Task.train", lambda *_, **__: {})
    monkeypatch.setattr("jaxmp.tasks.asking.complete", lambda *_, **__: ["b"])
    run(main, "train", *job, "--out", tmp_path / "run")
    assert loaded_dtypes.pop() == ("bfloat16", "float32")
    run(main, "train", *job, "--out", tmp_path / "run", "--lora-rank", 2)
    run(main, "eval", *job)
    run(main, "generate", "--model", MODEL, "a")
    assert loaded_dtypes == [("bfloat16", "bfloat16")] * 3
    explanation = run(main, "explain", "--model", MODEL, "--mesh", "model=2", "--json").stdout
    assert json.loads(explanation)["compute_dtype"] == "bfloat16"


@pytest.mark.parametrize(
    ("supported", "flags", "expected"),
    [
        (False, [], ("float32", "float32")),
        (True, [], ("bfloat16", "bfloat16")),
        (False, ["--dtype", "bfloat16", "--param-dtype", "float32"], ("bfloat16", "float32")),
    ],
)
def test_a_resumed_run_keeps_its_dtypes(set_bfloat16_support, loaded_dtypes, job, supported, flags, expected, tmp_path):
    out = tmp_path / "run"
    command = ["train", *job, "--lora-rank", 2, "--batch-size", 2, "--out", out]
    set_bfloat16_support(supported)
    run(main, *command, *flags, "--steps", 1)
    assert tomllib.loads((out / "options.toml").read_text())["dtype"] == expected[0]

    set_bfloat16_support(expected[0] != "bfloat16")  # "auto" would now select the other dtype
    assert f"The run resumes in {expected[0]}" in run(main, *command, "--steps", 2).stderr
    run(main, "train", out / "options.toml", "--steps", 1, "--out", tmp_path / "rerun")
    assert loaded_dtypes == [expected] * 3 and len(logged(out)) == 2


def test_an_explicit_dtype_overrides_that_of_the_resumed_run(loaded_dtypes, job, tmp_path):
    command = ["train", *job, "--batch-size", 2, "--out", tmp_path / "run"]
    run(main, *command, "--steps", 1, "--dtype", "float32")
    run(main, *command, "--steps", 2, "--dtype", "bfloat16")
    run(main, *command, "--steps", 2)
    assert [dtype for dtype, _ in loaded_dtypes] == ["float32", "bfloat16", "bfloat16"]


@pytest.mark.parametrize(
    ("gpus", "expected"), [("2xH100", "bfloat16"), ("48GB", "bfloat16"), ("V100", "float32"), (None, "float32")]
)
def test_plan_resolves_auto_against_the_target_gpus(gpus, expected, set_bfloat16_support):
    set_bfloat16_support(False)
    plan = jaxmp.plan(CONFIG, gpus=gpus, mesh={"data": 1}, seq_length=8, dtype="auto", compiler="cpu")
    assert plan.options["dtype"] == expected
    assert f"--dtype {expected}" in plan.flags  # `jaxmp train` would otherwise choose by its own devices
