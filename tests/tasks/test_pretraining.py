"""The examples of `infill` and `span`."""

import collections
import itertools
import json

import numpy as np
import pytest

import jaxmp
from jaxmp import JaxmpError
from jaxmp.cli.main import main
from jaxmp.data.indexed import write_indexed
from jaxmp.tasks import Infill, Span
from jaxmp.tasks.infill.task import fill_in
from jaxmp.tasks.pretraining import Window
from tests.helpers import (
    GLM_TOKENIZER,
    REFERENCE,
    TEXTS,
    TINY_T5,
    assert_close,
    examples_of,
    logged,
    read_json,
    run,
    shared_case,
    tiny,
    word_pieces,
    write_lines,
)

WANTED = read_json(REFERENCE / "glm-tokenizer" / "expected.json")["pretraining"]
CLS, MASK, SOP, EOP, SMASK, EOS = 354, 355, 358, 359, 360, 352  # here [gMASK] is EOP's id


@pytest.mark.parametrize("wanted", WANTED, ids=lambda wanted: wanted["kind"])
def test_given_its_spans_an_example_is_upstreams(wanted):
    ids, spans = np.array(wanted["document_ids"]), [tuple(span) for span in wanted["spans_in_generation_order"]]
    mask, closed = wanted["input_ids"][min(spans)[0]], max(spans)[1] < len(ids)
    example = fill_in(ids, spans, mask, SOP, EOP if closed else None, len(wanted["input_ids"]))
    assert [example[key].tolist() for key in ("input_ids", "position_ids", "prefix_length")] == [
        wanted[key] for key in ("input_ids", "position_ids", "attention_mask")
    ]
    assert np.array_equal(example["labels"], np.where(wanted["loss_mask"], wanted["labels"], -100))


def blanks_of(example):
    """The context, and each blank's tokens by the index of its mask, in the order of generation."""
    counted = example["labels"] >= 0
    pairs = zip(example["position_ids"][0][counted], example["labels"][counted], strict=True)
    blanks = {at: [token for _, token in group] for at, group in itertools.groupby(pairs, lambda pair: pair[0])}
    return example["input_ids"][: example["prefix_length"]].tolist(), blanks


def test_the_three_objectives_come_in_their_shares_and_hide_what_they_should():
    model, task, rng = shared_case("glm-mp1"), Infill(seq_length=64), np.random.default_rng(0)
    stop = model.tokenizer.token_to_id("。")
    ids = np.where(np.arange(task.windows(model)[0]) % 6 == 5, stop, np.arange(task.windows(model)[0]) + 60)
    kinds, short, shuffled, open_ended = collections.Counter(), [], 0, 0
    for _ in range(600):
        context, blanks = blanks_of(task.example(model, Window(ids, 0 * ids, rng, rng)))
        (kind,) = {context[at] for at in blanks}
        kinds[kind] += 1
        spans = {at: [token for token in blank if token != EOP] for at, blank in blanks.items()}
        assert [token for at, own in enumerate(context) for token in spans.get(at, [own])] == [CLS, *ids]
        assert sum(map(len, spans.values())) >= (0.25 if kind == EOP else 0.15) * (len(ids) + 1) or len(spans) == 5
        if kind == MASK:
            short += map(len, spans.values())
            shuffled += list(spans) != sorted(spans)
            assert all(0 < at < len(context) - 1 and at + 1 not in spans for at in spans)
        elif kind == SMASK:
            assert all(span[-1] == stop or span[-1] == ids[-2] for span in spans.values())
        else:
            suffix = max(blanks) == len(context) - 1
            assert suffix == (blanks[max(blanks)][-1] != EOP) and len(blanks) == 1
            open_ended += suffix
    assert [kinds[kind] / 600 for kind in (MASK, SMASK, EOP)] == pytest.approx([0.5, 0.3, 0.2], abs=0.05)
    assert np.mean(short) == pytest.approx(3 / (1 - np.exp(-3)), abs=0.2) and shuffled > kinds[MASK] / 2
    assert open_ended / kinds[EOP] == pytest.approx(0.5, abs=0.15)


@pytest.mark.parametrize("length", [1, 2, 3, 5])
def test_the_short_last_window_of_a_corpus_works(length, tmp_path):
    t5, rng, ids = tiny(TINY_T5), np.random.default_rng(0), np.array([7, 8, EOS, 9, EOS][:length])
    t5.tokenizer = word_pieces(tmp_path)
    Span().adapt(t5, [], 0)
    for task, model in [(Infill(seq_length=16), shared_case("glm-mp1")), (Span(seq_length=16), t5)] * 20:
        assert task.example(model, Window(ids, 0 * ids, rng, rng))["input_ids"].shape == (16,)


def test_a_batch_has_one_objective_and_its_rows_do_not_depend_on_the_process(tmp_path):
    data = write_lines(tmp_path / "a.jsonl", [{"text": text} for text in TEXTS])
    examples, indices = (
        examples_of(Infill(seq_length=32, sentence_share=0), shared_case("glm-mp1"), data, cache=tmp_path),
        np.arange(4),
    )
    batches = [examples.batch(indices, indices, (0, number)) for number in range(12)]
    assert {tuple((batch["input_ids"] == MASK).any(1)) for batch in batches} == {(True,) * 4, (False,) * 4}
    assert np.array_equal(examples.batch(indices, indices[2:], (0, 3))["labels"], batches[3]["labels"][2:])
    alone, together = (
        examples.batch(rows, np.arange(len(rows)), None)["labels"][-1] for rows in (indices[3:], indices)
    )
    assert np.array_equal(alone, together)


def test_span_corruption_has_t5s_lengths_and_loses_nothing(tmp_path):
    model, task, rng = tiny(TINY_T5), Span(seq_length=512), np.random.default_rng(0)
    model.tokenizer = word_pieces(tmp_path)
    task.adapt(model, [], 0)
    ids = 1000 + np.arange(task.windows(model)[0])
    example, end = task.example(model, Window(ids, 0 * ids, rng, rng)), model.tokenizer.token_to_id("[EOS]")
    source, target = example["input_ids"].tolist(), example["labels"].tolist()
    assert (len(ids), len(target)) == (568, 114)  # the figures of Google's code, for 512
    assert (source.pop(), target.pop(), model.config.eos_token_id) == (end, end, (end,))
    sentinels = [token for token in source if token < 1000]
    assert [model.tokenizer.id_to_token(token) for token in sentinels] == [f"<extra_id_{n}>" for n in range(28)]
    hidden = dict(zip(sentinels, np.split(target, [target.index(token) for token in sentinels[1:]]), strict=True))
    assert [each for token in source for each in hidden.get(token, [0, token])[1:]] == ids.tolist()


@pytest.mark.slow
def test_glm_pretrains_from_a_preset_on_megatrons_files_alike_on_two_meshes(tmp_path):
    tokenizer = shared_case("glm-mp1").tokenizer
    write_indexed(tmp_path / "corpus", [([*tokenizer.encode(text), EOS], True) for text in TEXTS], len(tokenizer))
    job = [
        *("train", "--task", "infill", "--model", "glm-10b-chinese", "--tokenizer", GLM_TOKENIZER),
        *("--data", tmp_path / "corpus"),
    ]
    job += ["--num-layers", 1, "--hidden-size", 24, "--num-heads", 3, "--seq-length", 32, "--steps", 20, "--lr", 0.01]
    job += ["--holdout", 0.2, "--log-interval", 1, "--json"]
    single = json.loads(run(main, *job, "--mesh", "model=1", "--out", tmp_path / "a").stdout)
    split = [
        *("--mesh", "data=2,model=4", "--batch-size", 4, "--gradient-accumulation-steps", 2),
        "--checkpoint-activations",
    ]
    assert json.loads(run(main, *job, *split, "--out", tmp_path / "b").stdout)["perplexity"] == pytest.approx(
        single["perplexity"], rel=1e-3
    )
    assert_close(*([row["loss"] for row in logged(tmp_path / name)] for name in "ab"), atol=1e-3)
    assert single["perplexity"] == pytest.approx(np.exp(single["eval_loss"])) and single["perplexity"] < 100
    config = jaxmp.load(tmp_path / "b").config
    assert (config.vocab_size, config.sop_token_id, config.eos_token_id) == (384, SOP, (EOP,))


def test_each_task_names_the_models_that_it_takes(tmp_path):
    (tmp_path / "a.txt").write_text("text")
    for task, model, message in [
        (Infill(), shared_case("llama2-meta-mp2"), "infill trains a GLM"),
        (Span(), shared_case("glm-mp1"), "span trains a T5"),
        (jaxmp.tasks.LM(), tiny(TINY_T5), "Use --task span"),
    ]:
        with pytest.raises(JaxmpError, match=message):
            task.evaluate(model, tmp_path / "a.txt")
