"""No output lands on an input, and a save deletes only the checkpoint that it replaces."""

import os
import shutil
from pathlib import Path

import pytest

import jaxmp
from jaxmp import JaxmpError
from jaxmp.checkpoint.contents import checkpoint_files
from jaxmp.cli.convert import main as convert_command
from jaxmp.cli.main import main
from tests.formats.write import TASKS
from tests.helpers import (
    TINY_GLM,
    TINY_LLAMA,
    arrays,
    assert_same_bits,
    checkpoint,
    convert,
    copy_of,
    run,
    snapshot,
    stored,
    tiny,
)
from tests.small_run import trainer

RELEASED = Path(__file__).parents[1] / "formats" / "v1"
MINE = [
    "other.safetensors",
    "word2vec.model",
    "d/thesis.tex",
    "tokenizer/notes.txt",
    "model-00009-of-00009.safetensors",
]
REFUSALS = ("would replace", "something other than a jaxmp run", "is a file", "is a folder", "both name")


@pytest.fixture(scope="module")
def made(tmp_path_factory):
    """Each kind of input: models in both layouts, adapters and runs on them, tokenizers, data and options."""
    home = tmp_path_factory.mktemp("inputs")
    for name in ("gpt2", "llama", "forecast", "sentencepiece"):
        shutil.copytree(RELEASED / name, home / name)
    for name in ("pairs.jsonl", "series.csv"):
        shutil.copy(RELEASED / name, home)
    shutil.copytree(checkpoint("llama2-meta-mp2"), home / "meta")
    convert(home / "meta", home / "hf", "--to", "hf")
    jaxmp.save(jaxmp.add_lora(jaxmp.load(home / "hf"), 2), home / "lora", adapter_only=True)
    convert(home / "lora", home / "peft", "--to", "peft")
    options = {"out": home / "run", "steps": 1, "batch_size": 2, "progress": False}
    TASKS["seq2seq"][0].train(jaxmp.add_lora(jaxmp.load(home / "gpt2"), 2), home / "pairs.jsonl", **options)
    (home / "sides").mkdir()
    for name in ("val.source", "val.target", "train.source", "train.target"):
        (home / "sides" / name).write_text("the cat\n")
    (home / "eval.toml").write_text("batch_size = 2\n")
    (home / "link").symlink_to("hf")
    (home / "link.jsonl").symlink_to("pairs.jsonl")
    os.link(home / "pairs.jsonl", home / "hard.jsonl")
    shutil.copy(home / "series.csv", home / "series.svg")
    return home


EVAL = ["eval", "--mesh", "model=1", "--task", "seq2seq"]
TRAIN = ["train", "--mesh", "model=1", "--task", "seq2seq", "--steps", 1]
FORECAST = ["forecast", "--model", "forecast"]
# A command up to its output, and the inputs to put there.
CLASHES = [
    (["convert", "--overwrite", "hf"], ["hf", "hf/", "link", "sides/../hf", ".", "hf/config.json"]),
    (["convert", "--overwrite", "hf/model.safetensors"], ["hf"]),
    (["convert", "--overwrite", "--to", "hf", "meta"], ["meta"]),
    (["convert", "--overwrite", "--to", "peft", "lora"], ["lora", "hf", "link"]),
    (["convert", "--overwrite", "--to", "hf", "lora"], ["lora", "hf"]),
    (["convert", "--overwrite", "peft"], ["peft", "hf"]),
    (["convert", "--overwrite", "--adapter", "peft", "hf"], ["peft", "hf"]),
    (["convert", "--overwrite", "--to", "peft", "run"], ["run", "run/checkpoints", "run/checkpoints/1", "gpt2"]),
    (["convert", "--overwrite", "--to", "hf", "run/checkpoints/1"], ["run", "gpt2"]),
    (["convert", "--overwrite", "--tokenizer", "meta/tokenizer.model", "hf"], ["meta"]),
    (
        [*EVAL, "--model", "run", "--data", "pairs.jsonl", "--predictions"],
        [
            *("pairs.jsonl", "link.jsonl", "hard.jsonl", "run", "run/metrics.jsonl", "run/checkpoints/1/jaxmp.json"),
            *("gpt2/manifest.ocdbt", "gpt2/tokenizer/vocab.txt"),
        ],
    ),
    ([*EVAL, "--model", "hf", "--data", "sides", "--predictions"], ["sides/val.target", "hf/model.safetensors"]),
    ([*EVAL, "--model", "gpt2", "--data", "sides/val.source", "--predictions"], ["sides/val.target"]),
    (
        [*EVAL, "--model", "hf", "--adapter", "peft", "--tokenizer", "meta", "--data", "sides", "--predictions"],
        ["peft/adapter_config.json", "meta/tokenizer.model"],
    ),
    ([*EVAL, "eval.toml", "--model", "gpt2", "--data", "sides", "--predictions"], ["eval.toml"]),
    ([*FORECAST, "--data", "series.csv", "--out"], ["series.csv", "forecast/run.json", "llama/jaxmp.json"]),
    ([*FORECAST, "--data", "series.svg", "--plot"], ["series.svg"]),
    ([*FORECAST, "--data", "series.csv", "--plot", "next.svg", "--out"], ["next.svg"]),
    ([*TRAIN, "--model", "lora", "--data", "pairs.jsonl", "--out"], ["lora", "hf", "pairs.jsonl"]),
    ([*TRAIN, "--model", "run", "--data", "pairs.jsonl", "--out"], ["gpt2", "run/checkpoints/1", "run/checkpoints"]),
    ([*TRAIN, "--model", "meta", "--data", "pairs.jsonl", "--out"], ["meta"]),
]


@pytest.mark.parametrize(
    "line",
    [[*command, output] for command, outputs in CLASHES for output in outputs],
    ids=lambda x: " ".join(map(str, x)),
)
def test_each_output_on_each_input_is_refused(line, made, monkeypatch):
    monkeypatch.chdir(made)
    before = snapshot(made)
    result = run(convert_command, *line[1:], code=1) if line[0] == "convert" else run(main, *line, code=1)
    assert any(words in result.output for words in REFUSALS), result.output
    assert snapshot(made) == before


def test_every_option_that_writes_is_tried():
    writing = {"--out", "--plot", "--predictions"}
    options = {
        (name, flag) for name, command in main.commands.items() for param in command.params for flag in param.opts
    }
    tried = {(command[0], command[-1]) for command, _ in CLASHES}
    assert {pair for pair in options if pair[1] in writing} == {pair for pair in tried if pair[0] != "convert"}


def test_in_python_too(made, monkeypatch):
    monkeypatch.chdir(made)
    before, task = snapshot(made), TASKS["seq2seq"][0]
    adapted, restored = jaxmp.load("run"), jaxmp.restore(jaxmp.load("gpt2").config.build, "gpt2")
    for write in (
        lambda: jaxmp.save(adapted, "gpt2", overwrite=True, adapter_only=True),
        lambda: jaxmp.save(jaxmp.load("lora"), "link", overwrite=True, adapter_only=True),
        lambda: jaxmp.save(jaxmp.add_lora(restored, 2), "gpt2", overwrite=True, adapter_only=True),
        lambda: jaxmp.train_step(adapted, jaxmp.AdamW().build(1)).save("gpt2", overwrite=True, adapter_only=True),
        lambda: task.evaluate(adapted, "pairs.jsonl", predictions="hard.jsonl"),
        lambda: task.train(adapted, "run/metrics.jsonl", out="run"),
    ):
        with pytest.raises(JaxmpError, match="would replace"):
            write()
    assert snapshot(made) == before


def test_an_adapter_never_replaces_a_model_that_may_be_its_base(tmp_path):
    jaxmp.save(model := tiny(TINY_LLAMA), tmp_path / "base")
    with pytest.raises(JaxmpError, match="may be this adapter's base"):
        jaxmp.save(jaxmp.add_lora(model, 2), tmp_path / "base", overwrite=True, adapter_only=True)


@pytest.mark.slow
def test_a_model_may_be_saved_over_its_own_source_and_results_beside_their_inputs(made, tmp_path):
    model = jaxmp.load(shutil.copytree(made / "gpt2", tmp_path / "model"))
    jaxmp.save(model, tmp_path / "model", overwrite=True)
    assert_same_bits(stored(tmp_path / "model"), arrays(model))
    TASKS["seq2seq"][0].evaluate(model, made / "sides", predictions=tmp_path / "model" / "answers.jsonl")
    assert (tmp_path / "model" / "answers.jsonl").read_text().count("\n") == 1


def add_my_files(folder):
    for name in MINE:
        (folder / name).parent.mkdir(exist_ok=True)
        (folder / name).write_text(name)
    return {name: name.encode() for name in MINE}


def files_of(folder):
    return {name: data for name, data in snapshot(folder).items() if data is not False}


@pytest.mark.parametrize("old", ["ours", "released", "released run", "hf", "meta", "glm", "peft"])
def test_overwriting_removes_all_of_the_old_checkpoint_and_nothing_else(old, made, tmp_path):
    folder = tmp_path / "out"
    if old == "ours":
        convert(checkpoint("glm-hf"), folder)
    elif old == "glm":
        convert(checkpoint("glm-hf"), folder, "--to", "glm", "--mp", 2)
    else:
        released = {"released": RELEASED / "bert", "released run": RELEASED / "run" / "checkpoints" / "2"}
        shutil.copytree(released.get(old, made / old), folder)
    before = files_of(folder)
    mine = add_my_files(folder)
    jaxmp.save(tiny(TINY_GLM), folder, overwrite=True)

    new = {str(path.relative_to(folder)) for path in checkpoint_files(folder)}
    assert {name: data for name, data in files_of(folder).items() if name not in new} == mine
    assert not [name for name in before if "d/" in name and name in new]
    assert_same_bits(stored(folder), arrays(tiny(TINY_GLM)))
    assert os.listdir(tmp_path) == ["out"]


def test_an_export_keeps_my_files_too(made, tmp_path):
    folder = shutil.copytree(made / "hf", tmp_path / "out")
    mine = add_my_files(folder)
    convert(checkpoint("glm-hf"), folder, "--to", "hf", "--overwrite")
    assert mine.items() <= files_of(folder).items()
    assert_same_bits(stored(folder), stored(checkpoint("glm-hf")))


def test_a_file_of_mine_is_not_lost_to_a_new_one_of_its_name(tmp_path):
    jaxmp.save(tiny(TINY_LLAMA), tmp_path / "out")
    (tmp_path / "out" / "config.json").write_text("mine")
    before = snapshot(tmp_path)
    result = convert(checkpoint("glm-hf"), tmp_path / "out", "--to", "hf", "--overwrite", code=1)
    assert "config.json, which is no part of the old one" in result.output and snapshot(tmp_path) == before


def test_an_index_cannot_have_a_file_elsewhere_deleted(tmp_path):
    folder = copy_of("glm-hf", tmp_path)
    (tmp_path / "thesis.tex").write_text("mine")
    (folder / "model.safetensors.index.json").write_text('{"weight_map": {"a": "../thesis.tex"}}')
    jaxmp.save(tiny(TINY_LLAMA), folder, overwrite=True)
    assert (tmp_path / "thesis.tex").read_text() == "mine"


def test_a_run_spares_my_files_and_leaves_no_locks(tmp_path):
    (tmp_path / "options.toml").write_text("# mine")
    trainer(tmp_path, steps=1, keep=1).fit()
    mine = add_my_files(tmp_path / "checkpoints" / "1")
    for stale in (".lock", "checkpoints/.1.lock", "checkpoints/.7.lock"):
        (tmp_path / stale).touch()
    trainer(tmp_path, steps=2, keep=1).fit()
    assert files_of(tmp_path / "checkpoints" / "1") == mine and not list(tmp_path.rglob("*.lock"))
    assert (tmp_path / "options.toml").read_text() == "# mine"
    assert "steps = 2" in (tmp_path / "options.run.toml").read_text()
