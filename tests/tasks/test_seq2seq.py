import datetime
import json

import numpy as np
import pytest

import jaxmp
from jaxmp import JaxmpError
from jaxmp.cli.main import main
from jaxmp.data.template import Template
from jaxmp.data.tokenizers.messages import Chat
from jaxmp.models.text_format import Pair
from jaxmp.tasks import Seq2Seq
from jaxmp.tasks.complete import complete
from jaxmp.tasks.seq2seq.chats import chat_pairs, shortened
from jaxmp.tasks.seq2seq.rouge import rouge
from tests.helpers import (
    GLM_TOKENIZER,
    REFERENCE,
    TEXTS,
    checkpoint,
    examples_of,
    logged,
    read_json,
    read_lines,
    run,
    shared_case,
    whole_batch,
    write_lines,
)

DATA = REFERENCE / "glm-tokenizer" / "seq2seq"
WANTED = read_json(REFERENCE / "glm-tokenizer" / "expected.json")["seq2seq"]
FORMATS = {"customization": {}, "summary": {"prompt": "[sMASK] Content: {source}", "ascii_quotes": True}}
LLAMA = "llama2-meta-mp2"


@pytest.mark.parametrize("name", FORMATS)
def test_glms_examples_are_upstreams(name):
    examples = examples_of(Seq2Seq(source_length=20, target_length=10, **FORMATS[name]), shared_case("glm-mp1"), DATA)
    batch, prompts = whole_batch(examples), examples.asked.prompts(range(3))
    # A context without padding was cut; in its own format, one ends in a token that looks like padding.
    assert examples.truncated_sources == sum(row["input_ids"][18] != 352 for row in WANTED[name]["train"])
    assert examples.truncated_targets == 1
    for row, (trained, asked) in enumerate(zip(WANTED[name]["train"], WANTED[name]["eval"], strict=True)):
        counted = np.array(trained["loss_mask"]) > 0
        seen = np.flatnonzero(counted)[-1] + 1  # what follows is padding that nothing attends to
        assert batch["input_ids"][row, :seen].tolist() == trained["input_ids"][:seen]
        assert np.array_equal(batch["position_ids"][row, :, :seen], np.array(trained["position_ids"])[:, :seen])
        assert np.array_equal(batch["labels"][row, :30], np.where(counted, trained["labels"], -100))
        assert batch["prefix_length"][row] == prompts["prefix_length"][row] == trained["attention_mask"]
        assert [prompts[key][row].tolist() for key in ("input_ids", "position_ids")] == [
            asked["input_ids"],
            asked["position_ids"],
        ]


@pytest.mark.parametrize(
    ("flags", "wanted"),
    [
        (["--task", "customization"], WANTED["customization"]["train_batch_loss_smoothing_0.0"]),
        (["--task", "cnn_dm_original", "--label-smoothing", 0.1], WANTED["summary"]["train_batch_loss_smoothing_0.1"]),
        (
            ["--task", "seq2seq", "--label-smoothing", 0.1, "--mask-pad-token"],
            WANTED["customization"]["mask_pad_token"]["train_batch_loss_smoothing_0.1"],
        ),
    ],
)
def test_glms_flags_give_upstreams_loss(flags, wanted, tmp_path, caplog):
    model = [
        *("--load-pretrained", checkpoint("glm-mp1"), "--num-heads", 8, "--tokenizer", GLM_TOKENIZER, "--block-lm"),
        "--task-mask",
    ]
    data = ["--data-dir", DATA, "--split", "train", "--src-seq-length", 20, "--tgt-seq-length", 10, "--select-topk"]
    result = run(
        main, "eval", *model, *data, *flags, "--mesh", "model=1", "--json", "--predictions", tmp_path / "p.jsonl"
    )
    scores, rows = json.loads(result.stdout), read_lines(tmp_path / "p.jsonl")
    assert scores["loss"] == pytest.approx(wanted, abs=1e-4)
    assert (scores["examples"], scores["truncated_targets"]) == (3, 1) and "Truncated" in caplog.text
    assert rows[2]["target"] == "the film"
    assert scores.items() >= rouge([row["target"] for row in rows], [row["prediction"] for row in rows]).items()


def test_an_evaluation_scores_each_prediction_against_its_own_target(tmp_path):
    """A random model's ROUGE is 0 whatever is compared, so two of the three targets are its own texts."""
    model = shared_case(LLAMA)
    sources = ["the old train stopped", "cat", "the music"]  # generation sorts them by length
    own = [text.strip() for text in complete(model, [f"{source}\n" for source in sources], max_new_tokens=4)]
    assert len(set(own)) == 3
    rows = [{"source": s, "target": t} for s, t in zip(sources, [own[0], own[1], "qqq zzz"], strict=True)]
    data = write_lines(tmp_path / "a.jsonl", rows)
    scores = Seq2Seq(max_new_tokens=4).evaluate(model, data, batch_size=2, predictions=tmp_path / "p.jsonl")
    assert [row["prediction"] for row in read_lines(tmp_path / "p.jsonl")] == own
    assert [scores[kind] for kind in ("rouge1", "rouge2", "rougeL")] == pytest.approx([200 / 3] * 3)


def test_every_shard_of_a_split_is_read(tmp_path):
    for name in ("train.0.source", "train.0.target", "train.1.source", "train.1.target"):
        (tmp_path / name).write_bytes(f"\ufeff{name}\r\n\r\nlast\r\n".encode())
    records = examples_of(Seq2Seq(), shared_case("glm-mp1"), tmp_path).records
    assert [record.target for record in records] == ["train.0.target", "last", "train.1.target", "last"]


def test_rouge():
    perfect = dict.fromkeys(("rouge1", "rouge2", "rougeL"), 100)
    for text in ["今天早上下了一场小雨。", "雨", "GLM是什么？", "Привет, мир", "नमस्ते दुनिया", "?"]:
        assert rouge([text], [text]) == perfect
    assert rouge(["今天下雨"], ["今 天，不下雨"]) == pytest.approx(
        {"rouge1": 800 / 9, "rouge2": 400 / 7, "rougeL": 800 / 9}
    )
    assert rouge(["今天下雨", "a"], ["明日晴", ""]) == dict.fromkeys(perfect, 0)

    from rouge_score.rouge_scorer import RougeScorer

    pair = "The cats were sleeping in the 2 gardens, it's said.", "A cat sleeps; it's in the garden_shed"
    theirs = RougeScorer(list(perfect), use_stemmer=True).score(*pair)
    assert rouge(pair[:1], pair[1:]) == pytest.approx({kind: 100 * score.fmeasure for kind, score in theirs.items()})


def test_a_long_text_is_cut_and_the_prompts_words_stay():
    tokenizer, template = shared_case(LLAMA).tokenizer, Template.of("Q: {a} or {b} A:")
    for keep, wanted in [("start", "Q: The cat sl"), ("end", "knew why. or rain A:")]:
        [(ids, cut)] = template.encode(tokenizer, [{"a": TEXTS[0], "b": "rain"}], 32, keep)
        text = tokenizer.decode(ids)
        assert cut and len(ids) == 32 and wanted in text and text.startswith("Q:") and text.endswith("or rain A:")


def learned_text(model, batch):
    return [model.tokenizer.decode(labels[labels >= 0]) for labels in batch["labels"]]


@pytest.mark.slow
def test_a_causal_model_learns_the_target_only_and_then_generates_it(tmp_path):
    rows = [
        {"q": "cat", "target": "slept"},
        {"q": "the old train", "target": "stopped here"},
        {"q": "music", "target": "played"},
    ]
    for split in ("train", "dev"):
        write_lines(tmp_path / f"{split}.jsonl", rows)
    model, task = jaxmp.load(checkpoint(LLAMA)), Seq2Seq(prompt="{q} did: ", target_length=16, num_beams=2)
    batch = whole_batch(examples_of(task, model, tmp_path))
    assert learned_text(model, batch) == [f"{row['target']}</s>" for row in rows]
    assert model.tokenizer.decode(batch["input_ids"][1]).startswith("the old train did: stopped here</s>")
    result = task.train(model, tmp_path, out=tmp_path / "run", steps=40, batch_size=3, optimizer=jaxmp.AdamW(3e-3))
    assert (result["eval_rouge1"], result["best_value"]) == (100, 100) and logged(tmp_path / "run")[0]["loss"] > result[
        "loss"
    ]
    assert read_lines(tmp_path / "run" / "predictions" / "40.jsonl") == [
        row | {"prediction": row["target"]} for row in rows
    ]


CHAT = [
    ("system", "Be brief."),
    ("user", "the cat?"),
    ("assistant", "it slept"),
    ("user", "why?"),
    ("assistant", "rain"),
]
MESSAGES = [{"role": role, "content": text} for role, text in CHAT]


@pytest.mark.parametrize(
    ("case", "wanted"),
    [
        (LLAMA, ["it slept </s> rain </s>"]),
        ("llama3-meta-mp2", ["it slept<|eot_id|>rain<|eot_id|>"]),
        ("chatglm2-hf", ["it slept", "rain"]),  # its format ends no past answer, so each turn stands alone
    ],
)
def test_a_chat_trains_on_the_assistants_turns(case, wanted, tmp_path):
    model, messages = shared_case(case), MESSAGES[case == "chatglm2-hf" :]
    share_gpt = [
        {"from": {"user": "human", "assistant": "gpt"}.get(m["role"], m["role"]), "value": m["content"]}
        for m in messages
    ]
    data = write_lines(tmp_path / "a.jsonl", [{"messages": [*messages, messages[-2]]}, {"conversations": share_gpt}])
    examples = examples_of(Seq2Seq(), model, data)
    batch, prompt = whole_batch(examples), model.tokenizer.encode_chat(messages[:-1])
    assert [text.replace(" ", "") for text in learned_text(model, batch)] == [
        text.replace(" ", "") for text in wanted * 2
    ]
    assert all(labels[labels >= 0][-1] in model.config.eos_token_id for labels in batch["labels"])
    assert batch["input_ids"][-1, : len(prompt)].tolist() == prompt
    # An evaluation asks each conversation's last question, once.
    assert examples.asked.pairs[1].context == prompt and [record.target for record in examples.records] == ["rain"] * 2
    short = examples_of(Seq2Seq(source_length=8, target_length=4), model, data)
    assert short.truncated_sources == 2 and all(
        len(pair.context) + len(pair.answer) <= 12 for pair in short.trained.pairs
    )


def test_a_long_chat_keeps_its_first_token_its_last_question_and_the_start_of_its_answer():
    pair = Pair(list(range(10)), list(range(10, 20)), learned=[True, False] * 5)
    assert shortened(pair, 8) == Pair([0, 7, 8, 9], [10, 11, 12, 13], learned=[True, False] * 2)
    assert shortened(Pair(pair.context, [10]), 8) == Pair([0, 4, 5, 6, 7, 8, 9], [10])


def test_the_first_examples_score_as_a_file_of_only_those(tmp_path):
    model, task = shared_case("chatglm2-hf"), Seq2Seq(source_length=40, target_length=8, max_new_tokens=2)
    last = [*MESSAGES[1:4], {"role": "assistant", "content": "the cat slept on " * 40}]
    chats = [{"messages": MESSAGES[1:]}, {"messages": last}]  # two rows each, one a turn
    whole, alone = (write_lines(tmp_path / f"{count}.jsonl", chats[:count]) for count in (2, 1))
    wanted = task.evaluate(model, alone)
    assert (wanted["examples"], wanted["truncated_targets"]) == (1, 0)
    assert task.evaluate(model, whole, max_examples=1) == pytest.approx(wanted, abs=1e-5)
    assert examples_of(task, model, whole).first(5).truncated_targets == 1


def test_a_jinja_template_shows_where_answers_end(tmp_path):
    template = "{% for m in messages %}<s>{{ m.role }}\n{{ m.content }}</s>\n{% endfor %}<s>assistant\n{{ '' }}"
    (tmp_path / "tokenizer.model").write_bytes(shared_case(LLAMA).tokenizer.files["tokenizer.model"])
    (tmp_path / "chat_template.jinja").write_text(template)
    tokenizer = jaxmp.load_tokenizer(tmp_path)
    (pair,) = chat_pairs(tokenizer, Chat(MESSAGES), (2,))
    assert tokenizer.decode(np.array(pair.answer)[pair.learned]) == "it slept</s>rain</s>"


@pytest.mark.parametrize(
    ("files", "options", "message"),
    [
        ({"train.source": "a\nb\nc\n", "train.target": "a\nb\n\n\n"}, {}, r"train.target, line 3, is empty"),
        ({"train.source": "a\nb\n", "train.target": "a\n"}, {}, "has 2 lines, but train.target has 1"),
        ({"train.source": "a\n"}, {}, "train.target is missing"),
        ({"data.jsonl": "{}"}, {}, r"has no train\.\* file, only data.jsonl"),
        ({"train.jsonl": '{"text": "a", "target": "b"}'}, {}, "has no 'source'.*--source-field"),
        ({"train.jsonl": '{"messages": [{"role": "user", "content": "a"}]}'}, {}, "nothing to learn"),
        ({"train.jsonl": '{"messages": "a"}'}, {}, "needs a list of messages"),
        ({"train.source": "a", "train.target": "a"}, {"prompt": "{text}"}, r"gives only \{source\}"),
        ({"train.source": "a", "train.target": "a"}, {"prompt": "summarize:"}, "must say where the text goes"),
        ({"train.source": "a", "train.target": "a"}, {"prompt": "{source:.200}"}, "only its name"),
        ({"train.source": "a", "train.target": "a"}, {"source_length": 512}, "positions. Lower --source-length"),
        (
            {"train.source": "a", "train.target": "a"},
            {"min_new_tokens": 9, "target_length": 8},
            "Raise --max-new-tokens",
        ),
    ],
)
def test_mistakes(files, options, message, tmp_path):
    for name, text in files.items():
        (tmp_path / name).write_text(text)
    with pytest.raises((JaxmpError, FileNotFoundError), match=message):
        examples_of(Seq2Seq(**options), shared_case("glm-mp1"), tmp_path)


def test_a_template_that_writes_the_date_gives_a_run_the_same_examples_every_day(tmp_path):
    (tmp_path / "tokenizer.model").write_bytes(shared_case(LLAMA).tokenizer.files["tokenizer.model"])
    (tmp_path / "chat_template.jinja").write_text(
        "{{ strftime_now('%Y') }}{% for m in messages %}{{ m.content }}</s>{% endfor %}"
    )
    model = jaxmp.load(checkpoint(LLAMA), tokenizer=tmp_path)
    batch = whole_batch(examples_of(Seq2Seq(), model, write_lines(tmp_path / "a.jsonl", [{"messages": MESSAGES}])))
    assert "2024" in model.tokenizer.decode(batch["input_ids"][0])
    assert str(datetime.date.today().year) in model.tokenizer.decode(model.tokenizer.encode_chat(MESSAGES[:2]))


@pytest.mark.parametrize("options", [{"prompt": "Q: {source}"}, {"truncate": "end"}, {"chat": False}], ids=str)
def test_a_chat_refuses_the_options_that_it_would_ignore(options, tmp_path):
    data = write_lines(tmp_path / "a.jsonl", [{"messages": MESSAGES}])
    with pytest.raises(JaxmpError, match="do not apply to a chat"):
        examples_of(Seq2Seq(**options), shared_case(LLAMA), data)
