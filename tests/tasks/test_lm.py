"""`jaxmp train --task lm`: its corpus, its packing and its command."""

import dataclasses
import gzip
import json
import struct
import tomllib

import numpy as np
import pytest

import jaxmp
from jaxmp import JaxmpError
from jaxmp.cli.main import main
from jaxmp.data import corpus as corpus_module
from jaxmp.data import texts as texts_module
from jaxmp.data.corpus import Framing, open_corpus
from jaxmp.data.splits import find_split
from jaxmp.sharding.hosts import Hosts
from jaxmp.tasks import LM
from tests.helpers import TEXTS, arrays, assert_close, checkpoint, examples_of, logged, run, shared_case, write_lines

LLAMA = "llama2-meta-mp2"


def documents_in(sources, cache, case=LLAMA, **framing):
    corpus = open_corpus(sources, Framing(tokenizer=shared_case(case).tokenizer, **framing), cache, Hosts())
    return [part.tolist() for part in np.split(corpus.read(0, len(corpus)), corpus.starts[1:-1])]


def encoded(texts, case=LLAMA):
    return [shared_case(case).tokenizer.encode(text, add_special_tokens=False) for text in texts]


@pytest.mark.parametrize(
    ("name", "data", "documents", "wanted"),
    [
        ("a.txt", b"one\ntwo\n\n \nthree\n", "file", ["one\ntwo\n\n \nthree\n"]),
        ("a.txt", "one\r\ntwo\r\n\r\n \r\nthree".encode("utf-8-sig"), "paragraph", ["one\ntwo", "three"]),
        ("a", "one\rtwo\r\r中\r".encode("utf-16"), "line", ["one", "two", "中"]),
        (
            "a.JSONL.gz",
            gzip.compress(b'{"text": "one\\ntwo", "id": 1}\n\n{"text": ""}\n{"text": "3"}', mtime=0),
            "line",
            ["one\ntwo", "3"],
        ),
        ("a.json", b'[\n {"text": "one"},\n {"text": "two"}\n]', "file", ["one", "two"]),
    ],
)
def test_forms_of_text(name, data, documents, wanted, tmp_path):
    (tmp_path / name).write_bytes(data)
    found = documents_in([tmp_path / name], tmp_path / "cache", documents=documents, before=(1,), after=(2,))
    assert found == [[1, *ids, 2] for ids in encoded(wanted)]


@pytest.mark.parametrize("case", [LLAMA, "llama3-meta-mp2"])
def test_a_long_text_is_tokenised_in_pieces_as_if_whole(case, tmp_path, monkeypatch):
    for module in (corpus_module, texts_module):
        monkeypatch.setattr(module, "LONGEST_PIECE", 70)
    (tmp_path / "a.txt").write_text(text := " ".join(TEXTS) + "\n" + "\n".join(TEXTS))
    assert documents_in([tmp_path / "a.txt"], tmp_path, case) == encoded([text], case)


def test_a_corpus_is_not_read_in_two_forms(tmp_path):
    for name in ("corpus.jsonl", "corpus_text_document.idx"):
        (tmp_path / name).touch()
    with pytest.raises(JaxmpError, match=r"both text and \.idx files"):
        documents_in([tmp_path], tmp_path)


def test_a_task_that_gains_a_field_still_knows_its_runs():
    later = dataclasses.make_dataclass("LM", [("added", int, 0)], bases=(LM,), frozen=True, kw_only=True)
    assert later(holdout=0.1).identity() == LM(holdout=0.1).identity() != later(holdout=0.1, added=1).identity()


def test_a_split_is_found_by_its_own_name_first(tmp_path):
    for name in ("val.txt", "dev.txt"):
        (tmp_path / name).touch()
    assert [find_split(tmp_path, split)[0].name for split in ("dev", "val", "valid")] == [
        "dev.txt",
        "val.txt",
        "val.txt",
    ]


def test_a_folders_validation_and_test_files_are_not_trained_on(tmp_path):
    for name, text in [
        ("wiki.train.txt", "one"),
        ("wiki-train_2.txt", "two"),
        ("wiki.valid.txt", "3"),
        ("wiki.train.xlsx", "not text"),
        ("test-0.txt", "4"),
    ]:
        (tmp_path / name).write_text(text)
    for split, wanted in [("train", ["two", "one"]), ("val", ["3"])]:
        corpus = examples_of(LM(), shared_case(LLAMA), tmp_path, split, tmp_path / "cache").corpus
        assert corpus.read(0, len(corpus)).tolist() == [index for ids in encoded(wanted) for index in [1, *ids, 2]]


def test_megatrons_files_and_several_sources(tmp_path):
    """Two documents of two sentences and one, laid out by hand as preprocess_data.py does."""
    (tmp_path / "c.bin").write_bytes(struct.pack("<6H", 5, 6, 7, 8, 9, 10))
    index = b"MMIDIDX\0\0" + struct.pack("<QBQQ3i3q3q", 1, 8, 3, 3, 2, 1, 3, 0, 4, 6, 0, 2, 3)
    (tmp_path / "c.idx").write_bytes(index)
    write_lines(tmp_path / "d.jsonl", [{"text": "one"}])
    wanted = [[5, 6, 7], [8, 9, 10]]
    for name in ("c", "c.bin", "c.idx"):
        assert documents_in([tmp_path / name], tmp_path / "cache") == wanted
    assert documents_in([tmp_path / "c", tmp_path / "d.jsonl"], tmp_path / "cache") == wanted + encoded(["one"])
    for name, data, message in [
        ("c.bin", b"\0" * 10, "has 10 bytes"),
        ("c.idx", index[:-3], "cut short"),
        ("c.idx", b"TNTIDX", "not a Megatron index"),
    ]:
        (tmp_path / name).write_bytes(data)
        with pytest.raises(JaxmpError, match=message):
            documents_in([tmp_path / "c"], tmp_path / "cache")


@pytest.mark.parametrize(
    ("name", "data", "message"),
    [
        ("a.jsonl", b'{"text": "a"}\n{"text": "b\n', "line 2, is not valid JSON"),
        ("a.json", b'\n[\n{"text": "a"},\n{"text": b}\n]', "line 4, is not valid JSON"),
        ("a.jsonl", b'{"content": "a"}', "line 1, has no 'text', only content. Name the field with --text-field"),
        ("a.jsonl", b'{"text": null}', "has null as its 'text'"),
        ("a.jsonl", b'"a"', "must be a JSON object"),
        ("a.txt", "ok\ncafé".encode("cp1252"), "line 2, is not UTF-8"),
        ("a.txt", "ok\n\n凯旋门位于巴黎。".encode("gbk"), "line 3, is not UTF-8"),
        ("a.txt.gz", gzip.compress(b"some text", mtime=0)[:-9], "cut short"),
        ("a.txt", b" \n", "holds no text"),
    ],
)
def test_bad_files(name, data, message, tmp_path):
    (tmp_path / name).write_bytes(data)
    with pytest.raises(JaxmpError, match=message):
        documents_in([tmp_path / name], tmp_path / "cache")


@pytest.mark.parametrize(("case", "shape"), [(LLAMA, "1x1"), (LLAMA, "2x4"), ("glm-hf", "1x2")])
def test_packed_documents_score_as_each_does_alone(case, shape, tmp_path):
    """A GLM's learned positions would show if they did not restart."""
    single, texts, total, count = shared_case(case), TEXTS[:3], 0, 0
    before, after = LM().frame(single)
    documents = [[*before, *ids, *after] for ids in encoded([text[:18] for text in texts], case)]
    ids = np.array([row + [0] * (max(map(len, documents)) - len(row)) for row in documents])
    logits = np.asarray(single(ids, **({"prefix_length": 0} if case == "glm-hf" else {})).logits, np.float64)
    for row, document in zip(logits, documents, strict=True):
        odds = row - np.log(np.exp(row).sum(-1, keepdims=True))
        total, count = total - odds[np.arange(len(document) - 1), document[1:]].sum(), count + len(document) - 1
    data = write_lines(tmp_path / "a.jsonl", [{"text": text[:18]} for text in texts])
    scores = LM(seq_length=sum(map(len, documents)) + 2).evaluate(shared_case(case, shape), data)
    assert scores == pytest.approx(
        {"loss": total / count, "perplexity": np.exp(total / count), "examples": 1}, rel=1e-4
    )


def test_every_token_is_predicted_once(tmp_path):
    data, seen = write_lines(tmp_path / "a.jsonl", [{"text": text} for text in TEXTS]), []

    class Counting(LM):
        def score(self, model, examples, batch_size):
            batch = examples.batch(np.arange(len(examples)), np.arange(len(examples)), None)
            predicted = (batch["segment_ids"][:, 1:] == batch["segment_ids"][:, :-1]) & (batch["labels"][:, 1:] >= 0)
            seen.extend(batch["labels"][:, 1:][predicted])
            return jaxmp.tasks.base.Scores({})

    Counting(seq_length=13).evaluate(shared_case(LLAMA), data)
    assert seen == [index for ids in encoded(TEXTS) for index in [*ids, 2]]


@pytest.fixture
def job(tmp_path):
    data = write_lines(tmp_path / "data.jsonl", [{"text": text} for text in TEXTS])
    return ["train", "--task", "lm", "--data", data, "--batch-size", 4, "--seq-length", 16, "--log-interval", 1]


@pytest.mark.slow
def test_the_command_resumes_records_its_options_and_leaves_a_model(job, tmp_path):
    out, model = tmp_path / "run", ["--model", checkpoint(LLAMA), "--holdout", 0.2, "--lr", 1e-3]
    run(main, *job, *model, "--steps", 3, "--out", out, "--mesh", "data=2,model=4", "--fsdp", "--remat")
    recorded = tomllib.loads((out / "options.toml").read_text())
    wanted = {"mesh": "data=2,model=4", "remat": "true", "learning_rate": 1e-3, "documents": "file", "steps": 3}
    assert recorded.items() >= wanted.items()
    result = run(main, "train", out / "options.toml", "--steps", 6, "--mesh", "model=1", "--no-fsdp", "--json")
    assert "Resuming" in result.stderr and "step 6/6: loss" in result.stderr
    plain = LM(seq_length=16, holdout=0.2).train(
        jaxmp.load(checkpoint(LLAMA)),
        job[4],
        out=tmp_path / "plain",
        steps=6,
        batch_size=4,
        log_interval=1,
        optimizer=jaxmp.AdamW(1e-3),
    )
    assert_close(*([row["loss"] for row in logged(folder)] for folder in (out, tmp_path / "plain")))
    assert json.loads(result.stdout)["eval_perplexity"] == pytest.approx(plain["eval_perplexity"], rel=1e-4)

    for folder in (out, tmp_path / "plain"):
        scores = run(main, "eval", "--model", folder, "--data", job[4], "--mesh", "model=1", "--json").stdout
        assert json.loads(scores)["perplexity"] == pytest.approx(plain["perplexity"], rel=1e-4)  # on the part held out
    assert jaxmp.load_tokenizer(out) == shared_case(LLAMA).tokenizer
    for change, message in [
        (["--seq-length", 17], "different data"),
        (["--config", "dropout=0.1"], "different model: dropout was 0.0, not 0.1"),
    ]:
        assert message in run(main, "train", out / "options.toml", *change, code=1).output
    assert "Known: 3, 6, best, latest" in run(main, "generate", "--model", out, "--tag", 4, "a", code=1).output


@pytest.mark.slow
def test_lora_on_the_command_line_saves_only_adapters(job, tmp_path):
    options = ["--model", checkpoint(LLAMA), "--out", tmp_path / "run", "--mesh", "model=2", "--dtype", "bfloat16"]
    for steps in (1, 2):
        run(
            main,
            *(*job, *options, "--lora-rank", 2, "--lora-targets", "query,up", "--trainable", "norm"),
            *("--steps", steps),
        )
    size = sum(path.stat().st_size for path in (tmp_path / "run" / "checkpoints" / "2").glob("**/d/*"))
    base, tuned = arrays(shared_case(LLAMA)), arrays(jaxmp.load(tmp_path / "run"))
    assert size < sum(value.nbytes for value in base.values()) / 10
    assert [path for path in base if not np.array_equal(base[path], tuned[path])] == ["params.norm.weight"]
    assert tuned["params.layers.1.mlp.up.lora.b"].any()


@pytest.mark.slow
def test_training_from_a_preset_or_a_config(job, tmp_path):
    sizes = {"hidden_size": 16, "num_layers": 1, "num_heads": 2, "num_kv_heads": 1, "mlp_size": 16}
    (tmp_path / "a.toml").write_text(f"steps = 1\ntokenizer = '{checkpoint(LLAMA)}'\nmesh = {{model = 1}}\n")
    (tmp_path / "own.json").write_text(json.dumps({"architecture": "llama", "vocab_size": 7, **sizes}))
    fields = [part for name, size in sizes.items() for part in ("--config", f"{name}={size}")]
    for name, model in [("preset", ["llama-3-8b", *fields]), ("config", [tmp_path / "own.json"])]:
        assert (
            "random weights" in run(main, *job, tmp_path / "a.toml", "--out", tmp_path / name, "--model", *model).stderr
        )
        config = jaxmp.load(tmp_path / name).config
        rows = -(-len(shared_case(LLAMA).tokenizer) // 128) * 128
        assert (config.vocab_size, config.eos_token_id, config.hidden_size) == (rows, (2,), 16)
        assert logged(tmp_path / name)[0]["loss"] == pytest.approx(np.log(rows), abs=0.1)


@pytest.mark.parametrize(
    ("arguments", "toml", "message"),
    [
        ([], "stpes = 3", "Did you mean 'steps'"),
        ([], "steps = 2.5", "steps in"),
        ([], "out = run", "is not valid TOML"),
        (["--config", "a.toml"], "", "needs no flag"),
        (["--data", "absent.txt"], "", "absent.txt does not exist"),
        (["--best", "rouge1"], "", "Unknown metric of lm"),
        (["--model", "/absent", "--text-field", "body"], "", "line 1, has no 'body'"),  # before the model is opened
        (["--max-eval-examples", 2], "", "need something to evaluate"),
        (["--lora-alpha", 2], "", "--lora-alpha needs --lora-rank"),
        (["--microbatches", 3], "", "A batch of 4 cannot be cut"),
        (["--trainable", "mpl"], "", "Did you mean 'mlp'"),
        (["--lr", -1], "", "learning_rate must be a number of at least 0"),
        (["--process-id", 1], "", "every process needs --coordinator"),
        (["--model", checkpoint("glm-hf"), "--seq-length", 5000], "", "positions. Lower it"),
        (["--model", checkpoint("sat-llama-mp2")], "", "has no tokenizer"),
    ],
)
def test_mistakes(arguments, toml, message, job, tmp_path):
    (tmp_path / "a.toml").write_text(toml)
    given = [
        *(tmp_path / "a.toml", "--model", checkpoint(LLAMA), "--out", tmp_path / "run", "--mesh", "model=1"),
        *arguments,
    ]
    assert message in run(main, *job, *given, code=1).output
