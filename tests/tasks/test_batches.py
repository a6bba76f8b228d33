"""A task's batches, in a loop of one's own."""

import numpy as np
import optax
import pytest

import jaxmp
from tests.helpers import TEXTS, assert_close, load_case, shared_case

CASE = "llama3-meta-mp2"
CHATS = [
    [
        {"role": "user", "content": text[: 3 + 5 * number]},
        {"role": "assistant", "content": text[: 2 + 4 * number].strip()},
    ]
    for number, text in enumerate(TEXTS)
]
pytestmark = pytest.mark.filterwarnings("ignore:The tokenizer has no chat template")


def trained_texts(model, batches):
    rows = [row for batch in batches for row in batch["labels"]]
    return [model.tokenizer.decode(row[row >= 0], skip_special_tokens=True) for row in rows]


def test_conversations_and_records_give_each_example_once_with_labels_on_the_answers():
    model, task = shared_case(CASE), jaxmp.tasks.Seq2Seq()
    answers = [chat[1]["content"] for chat in CHATS]
    batches = list(task.batches(model, CHATS, batch_size=4))
    assert [len(batch["input_ids"]) for batch in batches] == [4, 4, 1]
    assert trained_texts(model, batches) == answers

    shuffled = trained_texts(model, task.batches(model, [{"messages": chat} for chat in CHATS], seed=1))
    assert shuffled != answers and sorted(shuffled) == sorted(answers)
    pairs = [{"prompt": "Say:", "completion": answer} for answer in answers]
    assert trained_texts(model, task.batches(model, pairs)) == answers


def test_microbatches_divide_the_last_batch():
    with pytest.warns(jaxmp.JaxmpWarning, match="leaves out its last 1 of 9 examples"):
        batches = list(jaxmp.tasks.Seq2Seq().batches(shared_case(CASE), CHATS, batch_size=6, microbatches=2))
    assert [len(batch["input_ids"]) for batch in batches] == [6, 2]


def test_a_batch_that_was_packed_for_microbatches_loses_no_token_when_it_is_run_whole():
    model = shared_case(CASE)
    batch = next(jaxmp.tasks.Seq2Seq().batches(model, CHATS[:8], batch_size=8, pack=True, microbatches=2))
    padded = {name: values for name, values in batch.items() if name != "arrangement"}
    assert len(padded) < len(batch)
    assert_close(jaxmp.token_log_probs(model, batch), jaxmp.token_log_probs(model, padded))


def test_a_bad_record_is_named_by_its_place():
    with pytest.raises(jaxmp.JaxmpError, match="line 2"):
        next(jaxmp.tasks.Seq2Seq().batches(shared_case(CASE), [{"messages": CHATS[0]}, {"text": "a"}]))


@pytest.mark.slow
def test_a_packed_batch_gives_the_padded_ones_log_probabilities_and_step():
    def results(pack):
        model = load_case(CASE, "2x1", config={"dropout": 0.1})
        batch = next(jaxmp.tasks.Seq2Seq().batches(model, CHATS, batch_size=8, pack=pack))
        assert ("arrangement" in batch) == pack
        order = np.lexsort(batch["input_ids"].T)
        log_probs = np.asarray(jaxmp.token_log_probs(model, batch))[order]
        metrics = jaxmp.train_step(model, optax.sgd(0.1))(batch)
        return log_probs, [metrics["loss"], metrics["grad_norm"]]

    for ours, theirs in zip(results(True), results(False), strict=True):
        assert_close(ours, theirs)
