"""Files are parsed once, and tokenised once, in batches."""

import gzip
import tracemalloc

import numpy as np
import pytest

from jaxmp import JaxmpError, JaxmpWarning
from jaxmp.data import records, template, texts, tokenising
from jaxmp.data.padding import Widths
from jaxmp.tasks import LM, Classify, Seq2Seq
from jaxmp.tasks.classify import task as classify_module
from jaxmp.tasks.reading import Reading
from jaxmp.tasks.seq2seq import task as seq2seq_module
from tests.helpers import TEXTS, examples_of, load_case, shared_case, whole_batch, word_pieces, write_lines

LLAMA = "llama2-meta-mp2"
ROWS = [{"source": text, "target": "ab"[index % 2]} for index, text in enumerate(TEXTS)]
TASKS = {
    "seq2seq": lambda **changes: Seq2Seq(**{"prompt": "{source}", **changes}),
    "classify": lambda **changes: Classify(
        **{"prompt": "{source}", **changes}, label_field="target", label_words="a,b"
    ),
}


@pytest.fixture
def data(tmp_path):
    return write_lines(tmp_path / "train.jsonl", ROWS)


def counted(monkeypatch, owner, name):
    calls = []
    original = getattr(owner, name)

    def counting(*arguments, **keywords):
        calls.append(arguments)
        return original(*arguments, **keywords)

    monkeypatch.setattr(owner, name, counting)
    return calls


def assert_same_examples(ours, theirs):
    assert ours.fingerprint() == theirs.fingerprint()
    np.testing.assert_equal(whole_batch(ours), whole_batch(theirs))


@pytest.mark.parametrize(
    ("name", "module", "parser"),
    [("seq2seq", seq2seq_module, "read_split"), ("classify", classify_module, "read_labelled")],
)
def test_the_files_that_were_checked_are_not_parsed_again(name, module, parser, data, monkeypatch):
    calls = counted(monkeypatch, module, parser)
    task = TASKS[name]()
    model = load_case(LLAMA)
    task.check_training(data, None, None)
    task.adapt(model, [data], 0)
    assert examples_of(task, model, data).count() == len(ROWS)
    assert len(calls) == 1


@pytest.mark.parametrize("name", TASKS)
def test_a_file_that_changed_after_its_check_is_parsed_again(name, data):
    task = TASKS[name]()
    task.check_training(data, None, None)
    write_lines(data, ROWS[:2])
    assert examples_of(task, shared_case(LLAMA), data).count() == 2


@pytest.fixture
def corpus(tmp_path):
    """Two shards to train on, and a validation file of another kind."""
    (folder := tmp_path / "corpus").mkdir()
    write_lines(folder / "train-1.jsonl", [{"text": text} for text in TEXTS])
    write_lines(folder / "train-2.jsonl", [{"text": text} for text in TEXTS[:2]])
    (folder / "val.txt.gz").write_bytes(gzip.compress("\n".join(TEXTS).encode()))
    return folder


def corpus_fingerprints(task, corpus, cache):
    return [examples_of(task, shared_case(LLAMA), corpus, split, cache).fingerprint() for split in ("train", "val")]


@pytest.mark.parametrize(("share_of_disk", "reads"), [(0.25, 1), (0, 2)])
def test_a_corpus_is_read_once_if_there_is_room(share_of_disk, reads, corpus, tmp_path, monkeypatch):
    wanted = corpus_fingerprints(LM(), corpus, tmp_path / "unchecked")
    monkeypatch.setattr(texts, "_MOST_OF_FREE_SPACE", share_of_disk)
    opened = counted(monkeypatch, records, "check_file")
    task = LM()
    task.check_training(corpus, None, None)
    assert corpus_fingerprints(task, corpus, tmp_path / "cache") == wanted
    assert sorted(path for (path,) in opened) == sorted([*corpus.iterdir()] * reads)
    assert task._checked._spool.seek(0, 2) == 0


def test_a_corpus_that_changed_after_its_check_is_read_again(corpus, tmp_path):
    task = LM()
    task.check_training(corpus, None, None)
    write_lines(corpus / "train-1.jsonl", [{"text": "rain"}])
    assert corpus_fingerprints(task, corpus, tmp_path / "a") == corpus_fingerprints(LM(), corpus, tmp_path / "b")


@pytest.mark.parametrize("share_of_disk", [0.25, 0])
def test_the_check_finds_a_fault_at_the_end_of_a_corpus(share_of_disk, tmp_path, monkeypatch):
    monkeypatch.setattr(texts, "_MOST_OF_FREE_SPACE", share_of_disk)
    monkeypatch.setattr(tokenising, "LONGEST_PIECE", 10)
    data = write_lines(tmp_path / "a.jsonl", [{"text": "the cat"}] * 9 + [{"body": "slept"}])
    with pytest.raises(JaxmpError, match="line 10, has no 'text'"):
        LM().check_training(data, None, None)


def test_a_checked_corpus_is_not_kept_in_memory(tmp_path):
    (data := tmp_path / "a.txt").write_text(("the cat " * 1000 + "\n") * 2500)
    checked = texts.CheckedTexts()
    tracemalloc.start()
    try:
        checked.check(data, "text")
        characters = sum(map(len, checked.read(data, "text")))
        _, peak = tracemalloc.get_traced_memory()
    finally:
        tracemalloc.stop()
    assert characters == data.stat().st_size > 4 * peak


@pytest.mark.parametrize("name", TASKS)
def test_the_cache_serves_only_the_same_data_options_and_tokenizer(name, data, tmp_path, monkeypatch):
    def cached_and_fresh(case=LLAMA, **changes):
        task = TASKS[name](**changes)
        return [examples_of(task, shared_case(case), data, cache=cache) for cache in (tmp_path / "cache", None)]

    first, fresh = cached_and_fresh()
    assert_same_examples(first, fresh)
    calls = counted(monkeypatch, template.Template, "encode")
    assert_same_examples(*cached_and_fresh())
    assert len(calls) == 1  # for the fresh ones

    assert_same_examples(*cached_and_fresh(prompt="Q: {source}"))
    assert_same_examples(*cached_and_fresh(**{"seq_length" if name == "classify" else "source_length": 8}))
    assert_same_examples(*cached_and_fresh("llama3-meta-mp2"))
    write_lines(data, ROWS[::-1])
    assert_same_examples(*cached_and_fresh())


def test_a_damaged_cache_is_made_again(data, tmp_path):
    wanted = examples_of(Seq2Seq(), shared_case(LLAMA), data, cache=tmp_path / "cache")
    (file,) = (tmp_path / "cache").iterdir()
    whole = file.read_bytes()
    file.write_bytes(whole.replace(b"[1,", b"[7,"))
    with pytest.warns(JaxmpWarning, match="fail their checksum"):
        assert_same_examples(examples_of(Seq2Seq(), shared_case(LLAMA), data, cache=tmp_path / "cache"), wanted)
    assert file.read_bytes() == whole


def test_the_other_processes_read_what_the_first_tokenised(tmp_path, monkeypatch):
    class SecondProcess:
        def on_first(self, work):
            pass

    turns = [("user", "the cat?"), ("assistant", "it slept"), ("user", "why?"), ("assistant", "rain")]
    chat = {"messages": [{"role": role, "content": text} for role, text in turns]}
    data = write_lines(tmp_path / "a.jsonl", [ROWS[0], chat, ROWS[1]])
    model = shared_case(LLAMA)
    wanted = examples_of(Seq2Seq(), model, data, cache=tmp_path)
    calls = counted(monkeypatch, seq2seq_module.Encoder, "encode")
    assert_same_examples(Seq2Seq().read([data], "train", Reading(model, tmp_path, SecondProcess())), wanted)
    assert not calls
    learned = [model.tokenizer.decode(row[row >= 0]).replace(" ", "") for row in whole_batch(wanted)["labels"]]
    assert learned == ["a</s>", "itslept</s>rain</s>", "b</s>"]


@pytest.mark.parametrize("case", [LLAMA, "llama3-meta-mp2", "glm-mp1", "chatglm-hf", "word pieces"])
def test_a_batch_of_texts_gets_the_ids_that_each_gets_alone(case, tmp_path, monkeypatch):
    monkeypatch.setattr(tokenising, "LONGEST_PIECE", 120)
    tokenizer = word_pieces(tmp_path) if case == "word pieces" else shared_case(case).tokenizer
    texts = [*TEXTS, "", "  two\tspaces\n", "a [MASK] b</s><|eot_id|>", "中文", TEXTS[0], "long " * 50]
    assert tokenising.encode_texts(tokenizer, texts) == [tokenizer.encode(text, False) for text in texts]


def test_a_few_long_rows_do_not_widen_every_batch_nor_pass_the_models_positions():
    widths = Widths([5] * 95 + [27] * 5, limit=30)
    assert [widths.fit(lengths) for lengths in ([5, 5], [5, 27])] == [8, 30]


def test_a_batch_holds_a_bounded_amount_of_text(monkeypatch):
    monkeypatch.setattr(tokenising, "LONGEST_PIECE", 10)
    texts = ["aaaa", "bbbb", "cccc", "d" * 20, "e"]
    assert list(tokenising.in_batches(texts, len)) == [texts[:2], texts[2:3], texts[3:4], texts[4:]]
