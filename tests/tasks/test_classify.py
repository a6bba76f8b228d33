import json

import jax
import numpy as np
import optax
import pytest
from flax import nnx

import jaxmp
from jaxmp import JaxmpError
from jaxmp.cli.main import main
from jaxmp.models import BertConfig
from jaxmp.tasks import Classify
from jaxmp.tasks.classify.data import Labelled, class_names, read_labelled
from jaxmp.tasks.classify.scores import class_scores
from tests.helpers import (
    GLM_TOKENIZER,
    REFERENCE,
    TINY_LLAMA,
    TINY_T5,
    arrays,
    assert_close,
    checkpoint,
    examples_of,
    random_ids,
    read_json,
    read_lines,
    run,
    share,
    shared_case,
    texts,
    tiny,
    whole_batch,
    word_pieces,
    write_lines,
)

SST2 = REFERENCE / "glm-tokenizer" / "sst2"
WANTED = read_json(REFERENCE / "glm-tokenizer" / "expected.json")["sst2"]
LLAMA = "llama2-meta-mp2"
REVIEWS = [
    ("the film is warm", "good"),
    ("a dull story", "bad"),
    ("great music and a great ending", "good"),
    ("bad", "bad"),
]


@pytest.fixture
def reviews(tmp_path):
    return write_lines(tmp_path / "reviews.jsonl", [{"text": text, "label": label} for text, label in REVIEWS])


def scores_of(task, model, data):
    return np.asarray(nnx.jit(class_scores)(model, whole_batch(examples_of(task, model, data, "val"))))


@pytest.mark.parametrize(("number", "words"), [(0, "terrible,great"), (1, "bad,good")])
def test_glms_cloze_examples_logits_and_loss_are_upstreams(number, words):
    wanted, model = WANTED[f"pattern_{number}"], shared_case("glm-mp1")
    task = Classify(prompt="{sentence} It was [MASK].", label_words=words, seq_length=24)
    batch = whole_batch(examples_of(task, model, SST2, "val"))
    for row, example in enumerate(wanted["examples"]):
        assert batch["input_ids"][row].tolist() == example["input_ids"]
        assert batch["position_ids"][row].tolist() == example["position_ids"]
        assert (batch["prefix_length"][row], batch["classes"][row]) == (example["attention_mask"], example["label"])
    assert_close(scores_of(task, model, SST2), wanted["class_logits"])
    flags = [
        *("--model", checkpoint("glm-mp4"), "--num-heads", 8, "--tokenizer", GLM_TOKENIZER),
        *("--model-parallel-size", 4),
    ]
    result = run(
        main, "eval", *flags, "--task", "SST-2", "--data", SST2, "--seq-length", 24, "--pattern-id", number, "--json"
    )
    correct = int((np.argmax(wanted["class_logits"], 1) == [1, 0]).sum())
    assert json.loads(result.stdout) == pytest.approx(
        {"loss": wanted["loss"], "accuracy": correct / 2, "correct": correct, "examples": 2}, abs=1e-4
    )


def test_max_examples_scores_only_the_first():
    task = Classify(prompt="{sentence} It was [MASK].", label_words="terrible,great", seq_length=24)
    odds = np.asarray(jax.nn.log_softmax(np.array(WANTED["pattern_0"]["class_logits"][0])))
    correct = int(odds.argmax() == 1)
    assert task.evaluate(shared_case("glm-mp1"), SST2, max_examples=1) == pytest.approx(
        {"loss": -odds[1], "accuracy": correct, "correct": correct, "examples": 1}, abs=1e-4
    )


def log_odds(model, ids, **keywords):
    return np.asarray(jax.nn.log_softmax(model([ids], **keywords).logits[0]))


def test_label_words_of_several_tokens_score_their_summed_log_odds(reviews):
    model = shared_case(LLAMA)
    ours = scores_of(
        Classify(prompt="{text} was [MASK]", label_words={"bad": "awful", "good": "the best"}), model, reviews
    )
    start = len(model.tokenizer.encode("a dull story was"))
    for column, word in enumerate(["awful", "the best"]):
        ids = model.tokenizer.encode(f"a dull story was {word}")
        assert len(ids) > start + 1
        assert_close(ours[1, column], log_odds(model, ids)[np.arange(start - 1, len(ids) - 1), ids[start:]].sum())


@pytest.mark.slow
def test_t5_and_bert_answer_at_their_own_blank(reviews, tmp_path):
    task = Classify(prompt="{text} it was [MASK] .", label_words="bad,good")
    bert = tiny(BertConfig(vocab_size=40, hidden_size=16, num_layers=1, num_heads=2, init_std=0.5))
    t5, bert.tokenizer = tiny(TINY_T5), word_pieces(tmp_path)
    t5.tokenizer, words = (
        bert.tokenizer.with_tokens(["<extra_id_0>"]),
        list(map(bert.tokenizer.token_to_id, ("bad", "good"))),
    )
    ids = bert.tokenizer.encode("a dull story it was [MASK] .")
    assert_close(scores_of(task, bert, reviews)[1], np.asarray(bert([ids]).logits)[0, -3, words])
    ids[-3] = t5.tokenizer.token_to_id("<extra_id_0>")
    assert_close(
        scores_of(task, t5, reviews)[1], np.asarray(t5([ids], decoder_input_ids=[[0, ids[-3]]]).logits)[0, 1, words]
    )

    pair = write_lines(tmp_path / "pair.jsonl", [{"premise": "a story", "hypothesis": "bad", "label": 0}])
    batch = whole_batch(examples_of(Classify(label_words="bad,good"), bert, pair))
    assert bert.tokenizer.decode(batch["input_ids"][0, :7]).replace(" ", "") == "astory[SEP]bad[MASK]"
    assert batch["token_type_ids"][0].tolist() == [0, 0, 0, 0, 1, 1, 1, 0]


@pytest.mark.slow
@pytest.mark.parametrize(
    ("case", "flags", "trained"),
    [
        ("glm-hf", ["--mesh", "data=2,model=2", "--trainable", "mlp"], (".mlp.", "pooler")),
        (LLAMA, ["--lora-rank", 2, "--mesh", "model=1"], (".lora.", "pooler")),
        (
            "glm-hf",
            ["--prefix-length", 8, "--label-words", "bad,good", "--lr", 0.03, "--steps", 200, "--mesh", "model=1"],
            (".prefix.",),
        ),
    ],
    ids=["head", "head with lora", "cloze with a prefix"],
)
def test_training_learns_the_labels_and_the_saved_model_knows_its_task(case, flags, trained, reviews, tmp_path):
    out = tmp_path / "run"
    job = [
        *("--task", "classify", "--data", reviews, "--eval-data", reviews, "--steps", 60, "--batch-size", 4),
        *("--lr", 3e-3),
    ]
    assert (
        json.loads(run(main, "train", *job, "--model", checkpoint(case), "--out", out, *flags, "--json").stdout)[
            "accuracy"
        ]
        == 1
    )
    base = arrays(shared_case(case))
    for path, value in arrays(jaxmp.load(out)).items():
        assert (path not in base or not np.array_equal(value, base[path])) == any(part in path for part in trained)
    unlabelled = write_lines(tmp_path / "new.jsonl", [{"text": text} for text, _ in REVIEWS[:3]])
    run(main, "eval", "--model", out, "--data", unlabelled, "--predictions", tmp_path / "p.jsonl", "--mesh", "model=1")
    assert [row["prediction"] for row in read_lines(tmp_path / "p.jsonl")] == ["good", "bad", "good"]


def test_numbered_classes_are_in_the_order_of_their_values():
    assert class_names([Labelled("", {}, label) for label in ("10", "2", "-1", "2")]) == ("-1", "2", "10")


def test_a_file_that_starts_with_an_empty_object_is_named(tmp_path):
    with pytest.raises(JaxmpError, match=r"a\.jsonl starts with an empty object"):
        read_labelled([write_lines(tmp_path / "a.jsonl", [{}])], "train", (), None)


def test_a_second_file_without_labels_is_not_passed_over(reviews, tmp_path):
    other = write_lines(tmp_path / "b.jsonl", [{"text": "a", "labels": "bad"}])
    with pytest.raises(JaxmpError, match=r"b\.jsonl, line 1, has no labels"):
        read_labelled([reviews, other], "val", (), None)


def test_unlabelled_evaluation_data_is_refused_before_training(reviews, tmp_path):
    with pytest.raises(JaxmpError, match=r"b\.jsonl, line 1, has no label"):
        Classify().check_training(reviews, write_lines(tmp_path / "b.jsonl", [{"text": "a"}]), None)


def test_a_head_reads_the_last_real_token_of_a_causal_model():
    model, ids = tiny(TINY_LLAMA.replace(num_classes=3)), random_ids((2, 6))
    both = model(ids, attention_mask=[[1, 1, 1, 1, 0, 0], [0, 0, 1, 1, 1, 1]]).class_logits
    assert_close(both, model(np.stack([ids[0, :4], ids[1, 2:]])).class_logits)


@pytest.mark.slow
@pytest.mark.parametrize("config", [TINY_LLAMA, TINY_T5], ids=["llama", "t5"])
def test_a_prefix_is_split_by_heads_and_seen_while_generating(config):
    ids = random_ids((2, 5))

    def trained(shape):
        model = jaxmp.add_prefix(tiny(config, shape), 3)
        step = jaxmp.train_step(model, optax.adam(0.3))
        return model, [float(step({"input_ids": ids, "labels": ids})["loss"]) for _ in range(3)]

    (single, wanted), (split, losses) = trained("1x1"), trained("1x4")
    assert_close(losses, wanted, atol=1e-3)
    assert (
        wanted[2] < wanted[0]
        and share(getattr(split, "decoder", split).layers.block.attention.prefix.keys[...]) == 1 / 4
    )
    new = np.array(texts(jaxmp.generate(single, ids, max_new_tokens=3, eos_token_id=[])))
    fed = {"decoder_input_ids": np.pad(new, [(0, 0), (1, 0)])} if config is TINY_T5 else {}
    logits = single(ids if fed else np.concatenate([ids, new], 1), **fed).logits
    assert np.array_equal(logits[:, -4:-1].argmax(-1), new)


@pytest.mark.parametrize(
    ("name", "data"),
    [
        ("a.tsv", b'sentence\tlabel\n"ok , he said \t1\nbad\t0\n'),
        ("a.tsv", 'Sentence\tLabel\r\n"""ok , he said"\t1\r\nbad\t0\r\n\t\r\n'.encode("utf-16")),
        ("a.tsv", b'x1\t1\t\t"ok , he said\nx2\t0\t*\tbad\n'),  # CoLA
        ("a.csv", b'x1,1.0,,"""ok , he said"\nx2,0.0,*,bad\n'),  # CoLA, from a spreadsheet
        ("a.csv", b'\xef\xbb\xbfMy reviews,,\n\nid,sentence,label\n1,"""ok , he said",1.0\n2,bad,0.0E+00\n'),
        ("a.csv", b'sep=;\nlabel;sentence\n1;"""ok , he said"\n0;bad'),
        ("a.jsonl", b'{"sentence": "\\"ok , he said", "label": 1}\n{"sentence": "bad", "label": "0"}'),
    ],
)
def test_forms_of_a_file(name, data, tmp_path):
    (tmp_path / name).write_bytes(data)
    found = [(example.texts, example.label) for example in read_labelled([tmp_path / name], "train", (), None)]
    assert found == [({"sentence": '"ok , he said'}, "1"), ({"sentence": "bad"}, "0")]


@pytest.mark.parametrize(
    ("text", "options", "message"),
    [
        ("text,label\na,0\nb,c,1\nd,1", {}, "line 3, has 3 cells, but the header has 2"),
        ('text,label\n"a,0\nb,1', {}, "line 2, is not valid CSV"),
        ("text,label\na,0\nb,", {}, 'line 3, has "" as its label'),
        ("text,label\na,0\nb,NaN", {}, 'line 3, has "NaN" as its label'),
        ("text,label\na,0\nb,2", {}, "line 3, has the label '2', but the classes are 0, 1"),
        ("text,label,label\na,0,1", {}, "2 columns named 'label'"),
        ("review,label\na,0", {}, r'such as --prompt "\{review\}"'),
        ("text,y\na,0", {}, "no labels to train on"),
        ("text,label\na,0", {"label_words": ()}, "no classification head"),
        ("text,label\na,0", {"label_words": "same,same"}, "two or more different"),
        ("text,label\na,0", {"prompt": "[MASK] {text}"}, "cannot see what follows"),
    ],
)
def test_mistakes(text, options, message, tmp_path):
    (tmp_path / "a.csv").write_text(text)
    with pytest.raises(JaxmpError, match=message):
        examples_of(Classify(**{"label_words": "bad,good", **options}), shared_case(LLAMA), tmp_path / "a.csv")
