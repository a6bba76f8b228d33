"""What earlier releases stored opens, whole, and on another mesh than the one device that wrote it."""

import shutil
from pathlib import Path

import numpy as np
import pytest

import jaxmp
from jaxmp.checkpoint.format import FORMAT_VERSION
from tests.formats.write import CONFIGS, DATA, TASKS, TEXT, TOKENIZERS, logits, own_step, train_task, trainer
from tests.helpers import assert_close, edit_json, logged, mesh


@pytest.fixture(params=range(1, FORMAT_VERSION + 1), ids="v{}".format)
def stored(request, tmp_path, monkeypatch):
    """The expected values. A copy of the checkpoints is the current folder."""
    monkeypatch.chdir(shutil.copytree(Path(__file__).parent / "formats" / f"v{request.param}", tmp_path / "copy"))
    return np.load("expected.npz")


@pytest.mark.parametrize("name", [*CONFIGS, "adapter"])
def test_a_model_gives_its_logits(stored, name):
    model = jaxmp.load(name, mesh=mesh("1x2"))
    assert model.config.hidden_size == 8
    assert_close(logits(model), stored[name])


def test_a_tokenizer_and_class_names_are_kept(stored):
    model = jaxmp.load("bert")
    assert model.tokenizer.encode("The cat") == [2, 5, 11, 3] and model.config.class_names == ("no", "yes")


@pytest.mark.parametrize("name", TOKENIZERS)
def test_each_kind_of_tokenizer_keeps_its_added_tokens(stored, name):
    tokenizer = jaxmp.load_tokenizer(name)
    assert tokenizer.encode(TEXT) == stored[name].tolist() and len(tokenizer) - 1 in stored[name]


def test_a_step_goes_on_with_its_optimiser_state_and_dropout(stored):
    step = own_step(jaxmp.load("llama", mesh=mesh("2x2")))
    step.restore("step")
    assert step.count == 2
    assert_close([step(DATA)["loss"] for _ in range(3)], stored["step"])


def test_a_run_resumes_at_its_place_in_the_data(stored):
    first = logged(Path("run"))
    trainer(jaxmp.load("llama", mesh=mesh("2x2")), "run", 5).fit()
    assert logged(Path("run"))[:2] == first
    assert_close([row["loss"] for row in logged(Path("run"))], stored["run"])


@pytest.mark.parametrize("name", TASKS)
def test_a_tasks_run_opens_and_resumes(stored, name):
    assert jaxmp.load(name).config.hidden_size == 8
    first = logged(Path(name))
    assert_close(train_task(name, name, 3)["loss"], stored[name])
    assert logged(Path(name))[:2] == first


def test_a_run_on_a_corpus_resumes_although_its_tokenizers_config_is_now_followed(stored):
    Path("gpt2/tokenizer/tokenizer_config.json").write_text('{"additional_special_tokens": ["a"]}')
    assert len(jaxmp.load_tokenizer("gpt2").encode("cat", add_special_tokens=False)) == 3
    with pytest.warns(jaxmp.JaxmpWarning, match="goes on with the corrected examples"):
        train_task("lm", "lm", 3)
    assert [row["step"] for row in logged(Path("lm"))] == [1, 2, 3]


def test_a_newer_version_is_refused_by_every_reader(stored):
    for folder in ("llama", "step", "run/checkpoints/2"):
        edit_json(Path(folder, "jaxmp.json"), format_version=FORMAT_VERSION + 1)
    model = jaxmp.init(CONFIGS["llama"].build)
    for read in (
        lambda: jaxmp.load("llama"),
        lambda: jaxmp.load("adapter"),
        lambda: jaxmp.load("run"),
        lambda: jaxmp.restore(CONFIGS["llama"].build, "llama"),
        lambda: own_step(model).restore("step"),
        lambda: trainer(model, "run", 5).fit(),
    ):
        with pytest.raises(jaxmp.JaxmpError, match=f"format version {FORMAT_VERSION + 1}.*Upgrade jaxmp"):
            read()
