"""Data in Parquet, Arrow, shards, `datasets` objects and the Hub gives the examples that JSON Lines does."""

import gzip
import json
import sys

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

import jaxmp
from jaxmp import JaxmpError, JaxmpWarning
from jaxmp.cli.main import main
from jaxmp.data import sources
from jaxmp.data.records import RECORD_KINDS, read_records
from jaxmp.data.splits import files_of_split
from jaxmp.tasks import LM, Classify, Seq2Seq
from jaxmp.tasks.base import Scores
from jaxmp.tasks.predictions import with_results
from jaxmp.tasks.seq2seq.data import read_split
from jaxmp.tasks.seq2seq.layouts import Fields
from tests.helpers import CASES, checkpoint, examples_of, run, shared_case, word_pieces, write_lines

ROWS = [{"text": "the cat slept", "label": "good"}, {"text": "the train stopped", "label": "bad"}]
LLAMA = "llama2-meta-mp2"


@pytest.fixture
def datasets(tmp_path, monkeypatch):
    datasets = pytest.importorskip("datasets")
    monkeypatch.setattr(datasets.config, "HF_DATASETS_CACHE", tmp_path / "datasets-cache")
    monkeypatch.setattr(datasets.config, "HF_UPDATE_DOWNLOAD_COUNTS", False)
    return datasets


def rows_of(source, split="train"):
    with sources.as_paths(source) as paths:
        files = [file for path in paths for file in files_of_split(path, split, RECORD_KINDS)]
        return [row for file in files for _, row in read_records(file)]


def contents(source):
    with sources.as_paths(source) as paths:
        records = read_split(paths, "train", Fields({"source": "source"}, "target"))
    return [(record.values, record.target, record.chat, record.context) for record in records]


@pytest.mark.parametrize("name", sorted(path.name for path in CASES.iterdir()))
def test_each_layout_is_the_same_from_the_datasets_library(name, datasets, tmp_path):
    dataset = datasets.Dataset.from_json(str(CASES / name))
    dataset.to_parquet(tmp_path / "a.parquet")
    dataset.save_to_disk(tmp_path / "saved")
    datasets.DatasetDict(train=dataset).save_to_disk(tmp_path / "splits")
    (tmp_path / f"{name}.gz").write_bytes(gzip.compress((CASES / name).read_bytes()))
    files = [tmp_path / file for file in ("a.parquet", "saved", "splits", f"{name}.gz")]
    for source in [dataset, datasets.DatasetDict(train=dataset), *files]:
        assert contents(source) == contents(CASES / name)


def test_parquet_adds_no_nulls_to_nested_values(tmp_path):
    rows = [{"call": {"arguments": {"part": "bolt"}}, "id": 1}, {"call": {"arguments": {"city": "Oslo"}}, "id": 2}]
    pq.write_table(pa.Table.from_pylist(rows), tmp_path / "a.parquet")
    assert rows_of(tmp_path / "a.parquet") == rows


def test_a_nan_in_parquet_is_null_in_the_predictions(tmp_path):
    nan = float("nan")
    pair = {"source": "the cat", "target": "slept"}
    row = {**pair, "score": nan, "id": 1, "votes": [{"share": nan, "bounds": [0.5, float("inf")]}]}
    data = tmp_path / "a.parquet"
    pq.write_table(pa.Table.from_pylist([row]), data)

    class Uncompiled(Seq2Seq):
        def score(self, model, examples, batch_size):
            return Scores({}, [with_results(row, {"prediction": "a", "odds": (nan, 1.0)}) for row in rows_of(data)])

    Uncompiled().evaluate(shared_case(LLAMA), data, predictions=tmp_path / "out.jsonl")
    nulls = {"score": None, "votes": [{"share": None, "bounds": [0.5, None]}], "odds": [None, 1.0]}
    assert json.loads((tmp_path / "out.jsonl").read_text()) == {**pair, **nulls, "id": 1, "prediction": "a"}


def test_a_damaged_parquet_file_is_named(tmp_path):
    pq.write_table(pa.Table.from_pylist(ROWS), tmp_path / "a.parquet")
    (tmp_path / "a.parquet").write_bytes((tmp_path / "a.parquet").read_bytes()[:-20])
    with pytest.raises(JaxmpError, match=r"a\.parquet cannot be read.*Copy or export it again"):
        rows_of(tmp_path / "a.parquet")


@pytest.mark.parametrize("pattern", ["part-{}.parquet", "train/{}.parquet", "data/train-0000{}-of-00002.parquet"])
def test_a_folder_of_shards(pattern, tmp_path):
    for index, row in enumerate(ROWS):
        path = tmp_path / "set" / pattern.format(index)
        path.parent.mkdir(parents=True, exist_ok=True)
        pq.write_table(pa.Table.from_pylist([row]), path)
    (tmp_path / "set" / "README.md").write_text("A card.")
    assert rows_of(tmp_path / "set") == ROWS
    lines = write_lines(tmp_path / "a.jsonl", ROWS)
    for task in (LM(seq_length=8), Classify(label_words=("good", "bad"))):
        read = [examples_of(task, shared_case(LLAMA), data, cache=tmp_path) for data in (tmp_path / "set", lines)]
        assert read[0].fingerprint() == read[1].fingerprint()


def test_a_parquet_copy_beside_text_is_not_read_too(tmp_path):
    pq.write_table(pa.Table.from_pylist(ROWS[:1]), tmp_path / "train.parquet")
    write_lines(tmp_path / "train.jsonl", ROWS)
    assert rows_of(tmp_path) == ROWS


@pytest.mark.slow
def test_a_task_trains_on_a_dataset_as_on_its_files(datasets, tmp_path):
    rows = [{"source": row["text"], "target": row["label"]} for row in ROWS]
    for split in ("train", "validation"):
        write_lines(tmp_path / f"{split}.jsonl", rows)
    dataset = datasets.Dataset.from_list([rows[1], *rows]).select([1, 2])
    results = [
        Seq2Seq(max_new_tokens=1).train(jaxmp.load(checkpoint(LLAMA)), data, steps=1, batch_size=2, progress=False)
        for data in (tmp_path, datasets.DatasetDict(train=dataset, validation=dataset))
    ]
    assert [results[0][name] for name in ("loss", "eval_loss")] == [results[1][name] for name in ("loss", "eval_loss")]
    for data, message in [
        (dataset.with_transform(dict), "has a transform"),
        ({"input_ids": [[1, 2]]}, "A task reads files"),
    ]:
        with pytest.raises(JaxmpError, match=message):
            rows_of(data)


def test_a_hub_data_set_by_name(datasets, tmp_path, monkeypatch):
    """The library reads a local copy of the repository, into its cache as it would a download."""
    for subset, split, rows in [("en", "train", ROWS), ("en", "test", ROWS[:1]), ("chat", "train_sft", ROWS[1:])]:
        (tmp_path / "hub" / subset).mkdir(parents=True, exist_ok=True)
        write_lines(tmp_path / "hub" / subset / f"{split}.jsonl", rows)
    load_dataset = datasets.load_dataset

    def load_copy(name, subset):
        if name != "owner/reviews":
            raise datasets.exceptions.DatasetNotFoundError(f"{name} is gated.")
        files = {path.stem: str(path) for path in (tmp_path / "hub" / (subset or "en")).iterdir()}
        return load_dataset("json", data_files=files)

    monkeypatch.setattr(datasets, "load_dataset", load_copy)
    monkeypatch.chdir(tmp_path)
    assert [rows_of("owner/reviews", split) for split in ("train", "test")] == [ROWS, ROWS[:1]]
    assert rows_of("owner/reviews:chat#train_sft") == ROWS[1:]
    command = ["train", "--task", "lm", "--model", checkpoint(LLAMA), "--seq-length", 32, "--dry-run", "--json"]
    shown = json.loads(run(main, *command, "--data", "owner/reviews").stdout)["first_example"]
    assert shown == "<s>⟦the cat slept</s>⟧<s>⟦the train stopped</s>⟧"
    for name, message in [
        ("owner/reviews:chat", "has the splits train_sft. Choose one"),
        ("owner/reviews#dev", "Unknown split"),
        ("owner/other", "does not exist.*owner/other is gated"),
        ("owner/reviews.jsonl", "does not exist. Give the path"),
    ]:
        with pytest.raises((JaxmpError, FileNotFoundError), match=message):
            rows_of(name)


def test_a_hub_name_without_the_library_says_what_to_install(monkeypatch):
    monkeypatch.setitem(sys.modules, "datasets", None)
    with pytest.raises(FileNotFoundError, match=r"does not exist.*pip install datasets"):
        rows_of("owner/absent")


@pytest.mark.parametrize("task", ["lm", "seq2seq", "classify"])
def test_characters_that_the_tokenizer_lacks_are_counted_and_shown(task, tmp_path):
    word_pieces(tmp_path)
    rows = [{"text": "a { a { 中", "label": "good", "target": "a"}, {"text": "a", "label": "bad", "target": "a"}]
    data = write_lines(tmp_path / "a.jsonl", rows)
    flags = {
        "lm": ["--seq-length", 8],
        "seq2seq": ["--source-field", "text", "--config", "eos_token_id=3"],
        "classify": [],
    }[task]
    model = ["--model", checkpoint(LLAMA), "--tokenizer", tmp_path / "vocab.txt"]
    result = run(main, "train", "--task", task, *model, "--data", data, *flags, "--dry-run", "--json")
    assert "3 tokens of the" in result.stderr and "which lacks '{', '中'." in result.stderr
    assert json.loads(result.stdout)["unknown_tokens"] == 3


@pytest.mark.parametrize(
    ("last", "message"),
    [
        ("a film,Good", "line 4, has the label 'Good', and .* line 2, has 'good'"),
        ("Total,2", "line 4, looks like a row"),
    ],
)
def test_stray_labels_get_a_message(last, message, tmp_path):
    (tmp_path / "a.csv").write_text(f"text,label\nthe cat,good\nthe rain,bad\n{last}\n")
    with pytest.warns(JaxmpWarning, match=message):
        Classify().check({"train": [tmp_path / "a.csv"]})


@pytest.mark.parametrize(
    ("labels", "message"),
    [
        (["pos", "pos.", "neg"], "line 3, has the label 'pos.', .* a final period"),
        (["0", "#DIV/0!", "1"], "line 3, has the label '#DIV/0!', but all others are numbers"),
    ],
)
def test_a_mistyped_label_gets_a_warning(labels, message, tmp_path):
    (tmp_path / "a.csv").write_text("text,label\n" + "".join(f"rain,{label}\n" for label in labels))
    with pytest.warns(JaxmpWarning, match=message):
        Classify().check({"train": [tmp_path / "a.csv"]})
