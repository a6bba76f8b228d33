"""Each family says how it reads text, and the tasks only ask."""

import ast
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import pytest

import jaxmp
from jaxmp.models import Llama, preset
from jaxmp.models.config import Config
from jaxmp.models.text_format import CAUSAL, text_format_of
from jaxmp.tasks import Classify, Seq2Seq
from tests.helpers import TINY_T5, examples_of, shared_case, tiny, whole_batch, word_pieces, write_lines


def test_a_new_family_is_causal_unless_it_says_otherwise():
    @dataclass(frozen=True, kw_only=True)
    class NewConfig(Config):
        architecture = "new"

    assert text_format_of(NewConfig(vocab_size=8, hidden_size=8, num_layers=1, num_heads=1)) is CAUSAL


def test_the_families_that_can_be_a_forecasters_backbone():
    presets = jaxmp.models.PRESETS.values()
    backbones = {config.architecture for config in presets if text_format_of(config).can_be_backbone}
    llama_like = {config.architecture for config in presets if isinstance(config, jaxmp.models.LlamaConfig)}
    assert backbones == {"llama", "glm4", "gpt2", "bert"} | llama_like


def test_no_task_imports_a_family():
    families = {*jaxmp.models.__all__, "BlankModel", "BlankConfig"} - {"Output", "preset"}
    assert Llama.__name__ in families
    for path in Path(jaxmp.tasks.__file__).parent.glob("*/*.py"):
        imports = [node for node in ast.walk(ast.parse(path.read_text())) if isinstance(node, ast.ImportFrom)]
        assert not families & {name.name for node in imports for name in node.names}, path


@pytest.mark.parametrize(("name", "wanted"), [("t5-small", (20, 5)), ("gpt2", (25, 5)), ("glm-large", (25, 5))])
def test_a_plan_counts_the_target_where_the_family_puts_it(name, wanted):
    assert Seq2Seq(source_length=20, target_length=5).longest_example(preset(name)) == wanted


@pytest.fixture
def pair(tmp_path):
    return write_lines(tmp_path / "a.jsonl", [{"source": "the cat slept", "target": "good", "label": 0}])


def test_t5s_encoder_reads_the_prompt_and_its_decoder_the_target(pair, tmp_path):
    model = tiny(TINY_T5)
    model.tokenizer = word_pieces(tmp_path)
    batch = whole_batch(examples_of(Seq2Seq(), model, pair))
    good = model.tokenizer.token_to_id("good")
    assert batch["input_ids"][batch["attention_mask"]].tolist() == model.tokenizer.encode("the cat slept")
    assert batch["decoder_input_ids"][0, :2].tolist() == [0, good]
    assert batch["labels"][0, :3].tolist() == [good, 1, -100]


def test_chatglm_answers_after_gmask_and_sop(pair):
    model = shared_case("chatglm-hf")
    tokenizer = model.tokenizer
    context = [*tokenizer.encode("the cat slept", False), model.config.gmask_token_id, model.config.sop_token_id]
    answer = [*tokenizer.encode("good", False), model.config.eos_token_id[0]]
    batch = whole_batch(examples_of(Seq2Seq(chat=False), model, pair))
    assert batch["input_ids"][0, : len(context + answer)].tolist() == context + answer
    assert np.flatnonzero(batch["labels"][0] >= 0).tolist() == list(range(len(context), len(context + answer)))
    cloze = whole_batch(examples_of(Classify(prompt="{source}[MASK]", label_words="bad,good"), model, pair))
    assert cloze["input_ids"].ravel()[: len(context)].tolist() == context
    assert cloze["places"].ravel()[0] == len(context) - 1


def test_glm_scores_a_label_word_of_several_tokens_with_the_end_of_its_blank(pair):
    model = shared_case("glm-mp1")
    batch = whole_batch(examples_of(Classify(prompt="{source}", label_words="the old train,good"), model, pair))
    wanted = [*model.tokenizer.encode(" the old train", False), model.config.eos_token_id[0]]
    start = batch["prefix_length"][0, 0]
    assert batch["words"][0, 0].tolist() == wanted
    assert batch["places"][0, 0].tolist() == list(range(start, start + len(wanted)))
    assert batch["input_ids"][0, 0, start : start + len(wanted)].tolist() == [model.config.sop_token_id, *wanted[:-1]]
