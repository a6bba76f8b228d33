"""A path is a name, whatever characters it has and however it is spelled."""

import os
import random
from pathlib import Path

import pytest

import jaxmp
from jaxmp import JaxmpError
from jaxmp.checkpoint.runs import saved_steps
from jaxmp.cli.main import main
from jaxmp.paths import local_path
from jaxmp.training import run as run_folder
from tests.helpers import (
    TINY_LLAMA,
    arrays,
    assert_same_bits,
    checkpoint,
    convert,
    logged,
    run,
    stored,
    tiny,
    with_random_adapters,
)
from tests.marks import first_is_quick
from tests.processes import lm_job
from tests.small_run import losses, trainer

NAMES = [
    "run[1]",
    "a b",
    "back\\slash",
    "*",
    "100%25",
    "#1",
    "模型",
    "what?",
    "{0}",
    "a:b",
    "it's",
    "a|b",
    "x.lock",
    "$HOME",
]
SPELLINGS = ["absolute", "relative", "dots", "tilde", "link", "dots after a link"]


def spelled(path, how):
    """Another name of `path`, which is under the home folder. The current folder is there too."""
    home = Path.home()
    if how == "relative":
        return os.path.relpath(path)
    if how == "dots":
        return f"{path.parent}/../{path.parent.name}/./{path.name}/"
    if how == "tilde":
        return f"~/{path.relative_to(home)}"
    if how == "absolute":
        return path
    link = home / f"link-{len(os.listdir(home))}"
    link.symlink_to(path.parent)
    return link / path.name if how == "link" else link / ".." / path.parent.name / path.name


@pytest.fixture
def home(tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path))
    (tmp_path / "here").mkdir()
    monkeypatch.chdir(tmp_path / "here")
    return tmp_path


@pytest.fixture(scope="module")
def curve():
    (plain := trainer(None, steps=3)).fit()
    return losses(plain.history)


@pytest.mark.parametrize("seed", first_is_quick(*range(len(NAMES))))
def test_saving_loading_resuming_and_converting_under_awkward_paths(seed, home, curve):
    draw = random.Random(seed)
    parent = home / draw.choice(NAMES) / NAMES[seed]
    parent.mkdir(parents=True)
    whole, adapter, out, imported, exported = (parent / name for name in draw.sample(NAMES, 5))

    def name(path):
        return spelled(path, draw.choice(SPELLINGS))

    model = tiny(TINY_LLAMA)
    jaxmp.save(model, name(whole))
    jaxmp.save(model, name(whole), overwrite=True)
    adapted = with_random_adapters(jaxmp.add_lora(jaxmp.load(name(whole)), 2, targets=["query"]))
    assert arrays(adapted)["params.head.weight"].tobytes() == arrays(model)["params.head.weight"].tobytes()
    jaxmp.save(adapted, name(adapter), adapter_only=True)
    assert_same_bits(arrays(jaxmp.load(name(adapter))), arrays(adapted))

    trainer(name(out), steps=2, save_interval=1, keep=1).fit()
    trainer(name(out), steps=3, keep=1).fit()
    assert losses(logged(out)) == curve and os.listdir(out / "checkpoints") == ["3"]

    convert(name(whole), name(exported), "--to", draw.choice(["hf", "meta"]))
    convert(name(exported), name(imported))
    assert_same_bits(stored(name(imported)), arrays(model))
    assert set(parent.iterdir()) == {whole, adapter, out, imported, exported}
    assert not os.listdir(home / "here")


@pytest.mark.slow
def test_the_command_resumes_a_run_above_the_current_folder(home):
    for steps in (1, 2):
        run(main, *lm_job(home, steps), "--mesh", "model=1", "--out", "../run[1]")
    assert [row["step"] for row in logged(home / "run[1]")] == [1, 2]
    assert jaxmp.load("../run[1]").config.dropout == 0.1


def test_a_name_that_looks_like_a_pattern_matches_no_other(home):
    jaxmp.save(tiny(TINY_LLAMA), "run1")
    with pytest.raises(FileNotFoundError, match=r"run\[1\] does not exist"):
        jaxmp.load("run[1]")
    convert(checkpoint("glm-hf"), "run[1]", "--overwrite")
    assert jaxmp.load("run1").config == TINY_LLAMA != jaxmp.load("run[1]").config


def test_dots_after_a_link_mean_what_they_do_to_the_system(home):
    (home / "a" / "b").mkdir(parents=True)
    Path("link").symlink_to(home / "a" / "b")
    assert local_path("link/../m") == home / "a" / "m"
    assert local_path("link/m") == home / "here" / "link" / "m"


def test_a_run_keeps_its_folder_when_the_current_one_changes(home):
    job = trainer("run", steps=1)
    os.chdir(home)
    job.fit()
    assert list(saved_steps(home / "here" / "run")) == [1]


def test_a_run_that_could_not_save_does_not_begin(tmp_path, monkeypatch):
    def refuse(*_):
        raise PermissionError("This file system cannot rename.")

    monkeypatch.setattr(run_folder, "join_stores", refuse)
    job = trainer(tmp_path)
    with pytest.raises(OSError, match=r"A trial save .* failed, so training has not begun.*cannot rename"):
        job.fit()
    assert job.step.count == 0 and not os.listdir(tmp_path / "checkpoints")


def test_a_run_whose_trial_reads_back_wrong_does_not_begin(tmp_path, monkeypatch):
    write = run_folder.write_store
    monkeypatch.setattr(run_folder, "write_store", lambda *arguments: dict.fromkeys(write(*arguments), "0"))
    with pytest.raises(JaxmpError, match=r"A trial save .* failed"):
        trainer(tmp_path).fit()
