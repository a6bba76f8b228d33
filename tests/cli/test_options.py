"""What `jaxmp train` and `jaxmp generate` make of their flags. The model is loaded, but nothing is compiled."""

from types import SimpleNamespace

import pytest

from jaxmp.cli.glm_flags import GlmOptions
from jaxmp.cli.main import main
from jaxmp.cli.model import SourceOptions
from jaxmp.converters import resolving
from jaxmp.nn.setup import setup_of
from jaxmp.options.decoding import DecodingOptions
from jaxmp.tasks.base import Task
from tests.helpers import TEXTS, checkpoint, mesh, run

MODEL = checkpoint("llama2-meta-mp2")


@pytest.fixture
def train(tmp_path, monkeypatch):
    """Runs the command as far as `Task.train`, and returns that call's arguments."""
    calls = []

    def note(task, model, data, **options):
        calls.append(SimpleNamespace(task=task, model=model, **options))
        return {}

    def command(*flags):
        run(main, "train", "--task", "lm", "--model", MODEL, "--data", "data.txt", "--out", "run", *flags)
        return calls.pop()

    monkeypatch.setattr(Task, "train", note)
    monkeypatch.chdir(tmp_path)
    (tmp_path / "data.txt").write_text("\n".join(TEXTS))
    return command


def test_flags_reach_the_trainer_and_the_record(train):
    call = train("--mesh", "model=1", "--keep", 0, "--lr", 0.5, "--no-pack", "--offload", "--remat", "MLP", "--quiet")
    assert (call.keep, call.optimizer.learning_rate, call.pack, call.offload) == (None, 0.5, False, True)
    assert setup_of(call.model).execution.remat == "mlp" and not call.progress
    assert (call.record["keep"], call.record["remat"], call.record["mesh"]) == (0, "mlp", "data=1,model=1")
    # A later --mesh auto is to choose what was left open, and the hosts may be others.
    assert call.record["fsdp"] is None and call.record["microbatches"] is None
    assert not {"quiet", "json", "host_timeout", "fp16"} & call.record.keys()


def test_an_expert_axis_from_a_file_is_filled_and_recorded(train, tmp_path):
    mesh("4x2")
    (tmp_path / "a.toml").write_text("[mesh]\nexpert = -1\nmodel = 2")
    call = train("a.toml")
    assert call.record["mesh"] == "data=1,expert=4,model=2"
    assert setup_of(call.model).placement.ways("batch") == 4


@pytest.mark.parametrize(("stored", "given"), [("epochs", "steps"), ("steps", "epochs")])
def test_a_length_on_the_command_line_replaces_the_files(train, tmp_path, stored, given):
    (tmp_path / "a.toml").write_text(f"{stored} = 3")
    call = train("a.toml", "--mesh", "model=1", f"--{given}", 5)
    assert getattr(call, given) == 5 and not hasattr(call, stored)


def test_glms_flags_become_ours(train):
    mesh("4x2")
    call = train(
        *("--model-parallel-size", 2, "--fp16", "--checkpoint_activations", "--experiment-name", "first"),
        *("--batch-size", 8, "--microbatches", 2, "--gradient-accumulation-steps", 3),
    )
    assert (call.batch_size, call.microbatches, call.out) == (24, 6, "run/first")
    assert (call.record["mesh"], call.record["dtype"], call.record["remat"]) == ("data=4,model=2", "float16", "true")


def test_glms_config_flags_and_tasks():
    glm = GlmOptions(task_mask=True, num_layers=2, hidden_size=8, max_position_embeddings=512)
    source = glm.apply_to_source(SourceOptions(model="any", num_heads=4, config=("dropout=0.1",)))
    wanted = {"dropout": 0.1, "task_mask": True, "num_layers": 2, "hidden_size": 8, "max_positions": 513}
    assert source.config_fields() == wanted | {"num_heads": 4}
    assert glm.task_name("cnn_dm") == "seq2seq"
    assert glm.apply_to_task("cnn_dm", {"prompt": "{source}"}) == {"prompt": "{source}", "ascii_quotes": True}


def test_a_source_is_resolved_once(tmp_path, monkeypatch):
    located = []
    locate = resolving.locate
    monkeypatch.setattr(resolving, "locate", lambda name, *a, **k: located.append(name) or locate(name, *a, **k))
    monkeypatch.setattr(Task, "evaluate", lambda *_, **__: {"loss": 0.0})
    (tmp_path / "data.txt").write_text("\n".join(TEXTS))
    run(main, "eval", "--task", "lm", "--model", MODEL, "--data", tmp_path / "data.txt", "--mesh", "model=1")
    assert located == [str(MODEL)]


@pytest.mark.parametrize(
    ("flags", "wanted"),
    [
        ([], {}),
        (["--temperature", 1], {"temperature": 1, "do_sample": True}),
        (["--top-k", 0], {"top_k": 0, "do_sample": True}),
    ],
)
def test_a_sampling_flag_turns_sampling_on(flags, wanted, monkeypatch):
    received = {}
    monkeypatch.setattr(
        "jaxmp.tasks.asking.complete", lambda model, prompts, **options: received.update(options) or ["b"]
    )
    assert run(main, "generate", "--model", MODEL, "a", *flags).stdout == "b\n"
    assert received == vars(DecodingOptions(max_new_tokens=64, **wanted))
