"""The layouts of fine-tuning data, and chat templates, against transformers."""

import functools
import json
import shutil

import numpy as np
import pytest

import jaxmp
from jaxmp import JaxmpError, JaxmpWarning
from jaxmp.cli.main import main
from jaxmp.data.conversations import read_turns
from jaxmp.data.tokenizers.messages import Chat
from jaxmp.tasks import Seq2Seq
from jaxmp.tasks.complete import complete
from jaxmp.tasks.seq2seq.chats import chat_pairs
from tests.chat_templates import MARKED, SIMPLE, UNMARKED
from tests.helpers import (
    CASES,
    chat_tokenizer,
    checkpoint,
    convert,
    examples_of,
    read_json,
    read_lines,
    run,
    shared_case,
    write_lines,
)

LLAMA = "llama2-meta-mp2"
HISTORY = CASES / "history.jsonl"
LONG = Seq2Seq(source_length=700, target_length=300)
STOCK = read_lines(CASES / "tool-calls.jsonl")[0]["tools"]


def turn(role, content, **others):
    return {"role": role, "content": content, **others}


def call(part, **others):
    return {**others, "type": "function", "function": {"name": "stock", "arguments": {"part": part}}}


def stock_chat(part, content):
    asked = turn("user", f"How many {part}s are left?")
    return [asked, turn("assistant", content, tool_calls=[call(part)]), turn("tool", "40"), ANSWER]


ANSWER = turn("assistant", "There are 40.")
SIX_SEVENS = [turn("user", "What is 6 times 7?"), turn("assistant", "It is 48.")]
CORRECTED = [*SIX_SEVENS, turn("user", "Check again."), turn("assistant", "It is 42.")]
RIVER = [turn("user", "中国最长的河是哪条？"), turn("assistant", "长江。")]
# For each row of a file: the messages and keywords to give transformers, and how many answers are context only.
WANTED = {
    "tool-calls.jsonl": [
        (stock_chat("bolt", ""), {"tools": STOCK}, 0),
        (stock_chat("nut", None), {"tools": STOCK}, 0),
    ],
    "sharegpt.json": [
        (
            [
                turn("system", "You keep the stock list."),
                turn("user", "What do you do?"),
                turn("assistant", "I count parts."),
            ],
            {},
            0,
        ),
        (stock_chat("bolt", ""), {"tools": STOCK}, 0),
    ],
    "unweighted-turn.jsonl": [(CORRECTED, {}, 1)] * 2,
    "history.jsonl": [
        ([*RIVER, turn("user", "它有多长？"), turn("assistant", "大约六千三百公里。")], {}, 1),
        ([turn("user", "你好"), turn("assistant", "你好！")], {}, 0),
    ],
    "alpaca.json": [
        ([turn("user", question), turn("assistant", answer)], {}, 0)
        for question, answer in [
            ("Give the plural.\nmouse", "mice"),
            ("Name a metal.", "Copper"),
            ("Name a gas.", "Neon"),
        ]
    ],
    "odd-chats.jsonl": [(row["messages"], {}, 0) for row in read_lines(CASES / "odd-chats.jsonl")],
}


@pytest.fixture(scope="module")
def folder_for(tmp_path_factory):
    return functools.cache(lambda template: chat_tokenizer(tmp_path_factory.mktemp("tokenizer"), template))


@pytest.fixture(scope="module")
def model_for(folder_for):
    @functools.cache
    def model_for(template):
        return jaxmp.load(checkpoint(LLAMA), tokenizer=folder_for(template), config={"max_positions": 1024})

    return model_for


@pytest.fixture(scope="module")
def theirs(folder_for):
    return pytest.importorskip("transformers").AutoTokenizer.from_pretrained(folder_for(MARKED))


def their_labels(theirs, messages, keywords, context_only):
    """transformers' ids up to the last answer's end, and its assistant mask without the first answers."""
    encoded = theirs.apply_chat_template(messages, return_dict=True, return_assistant_tokens_mask=True, **keywords)
    mask = np.array(encoded["assistant_masks"], bool)
    answer_number = np.cumsum(np.diff(mask.astype(int), prepend=0) == 1)
    mask &= answer_number > context_only
    length = np.flatnonzero(mask)[-1] + 1
    return encoded["input_ids"][:length], mask[:length].tolist()


def our_labels(pair):
    return [*pair.context, *pair.answer], [False] * len(pair.context) + list(pair.learned or [True] * len(pair.answer))


def learned_text(tokenizer, pair):
    ids, trained = our_labels(pair)
    return tokenizer.spell(np.array(ids)[trained].tolist())


@pytest.mark.parametrize("template", [MARKED, UNMARKED], ids=["generation tags", "no tags"])
@pytest.mark.parametrize("name", WANTED)
def test_each_layout_gives_transformers_ids_and_mask(name, template, model_for, theirs):
    examples = examples_of(LONG, model_for(template), CASES / name)
    assert list(map(our_labels, examples.trained.pairs)) == [their_labels(theirs, *row) for row in WANTED[name]]
    for asked, (messages, keywords, _) in zip(examples.asked.pairs, WANTED[name], strict=True):
        prompt = theirs.apply_chat_template(messages[:-1], add_generation_prompt=True, **keywords)["input_ids"]
        assert asked.context == prompt


@pytest.mark.slow
def test_the_loss_is_transformers(model_for, theirs, tmp_path):
    import torch
    import transformers

    jaxmp.save(model_for(MARKED), tmp_path / "ours")
    convert(tmp_path / "ours", tmp_path / "hf", "--to", "hf")
    oracle = transformers.AutoModelForCausalLM.from_pretrained(tmp_path / "hf", dtype=torch.float32)
    total = count = 0
    for row in WANTED["unweighted-turn.jsonl"] + WANTED["odd-chats.jsonl"]:
        ids, mask = map(torch.tensor, their_labels(theirs, *row))
        total += oracle(ids[None], labels=torch.where(mask, ids, -100)[None]).loss.item() * mask.sum().item()
        count += mask.sum().item()
    data = [CASES / "unweighted-turn.jsonl", CASES / "odd-chats.jsonl"]
    loss = Seq2Seq(max_new_tokens=1).evaluate(model_for(MARKED), data)["loss"]
    assert loss == pytest.approx(total / count, abs=1e-4)


@pytest.mark.parametrize("template", [MARKED, UNMARKED], ids=["generation tags", "no tags"])
def test_documents_reasoning_and_a_templates_own_variables(template, model_for, theirs, tmp_path):
    messages = [turn("user", "why?"), turn("assistant", "rain", thinking="it is wet")]
    documents = [{"title": "天气", "text": "<wet>"}]
    rows = [{"messages": messages, "documents": documents}, {"prompt": CORRECTED[:3], "completion": CORRECTED[3:]}]
    model = model_for(template)
    pairs = examples_of(LONG, model, write_lines(tmp_path / "a.jsonl", rows)).trained.pairs
    assert our_labels(pairs[0]) == their_labels(theirs, messages, {"documents": documents}, 0)
    assert learned_text(model.tokenizer, pairs[0]) == "(it is wet)rain<|end|>"
    assert our_labels(pairs[1]) == their_labels(theirs, CORRECTED, {}, 1)
    keywords = {"tools": STOCK, "documents": documents, "opening": "Well,"}
    wanted = theirs.apply_chat_template(messages[:1], add_generation_prompt=True, **keywords)["input_ids"]
    assert model.tokenizer.encode_chat(messages[:1], **keywords) == wanted


def test_a_template_for_tool_use_is_chosen_for_tools_and_survives_saving(tmp_path):
    folder = chat_tokenizer(tmp_path / "tokenizer", None)
    (folder / "additional_chat_templates").mkdir()
    (folder / "chat_template.jinja").write_text(SIMPLE)
    (folder / "additional_chat_templates" / "tool_use.jinja").write_text(MARKED)
    jaxmp.save(jaxmp.load(checkpoint(LLAMA), tokenizer=folder), tmp_path / "saved")
    convert(tmp_path / "saved", tmp_path / "hf", "--to", "hf")
    oracle = pytest.importorskip("transformers").AutoTokenizer.from_pretrained(tmp_path / "hf")
    ours = jaxmp.load_tokenizer(tmp_path / "saved")
    for keywords in ({}, {"tools": STOCK}):
        wanted = oracle.apply_chat_template(SIX_SEVENS[:1], add_generation_prompt=True, **keywords)["input_ids"]
        assert ours.encode_chat(SIX_SEVENS[:1], **keywords) == wanted
        assert ("stock" in ours.spell(wanted)) == bool(keywords)


def test_generation_tags_over_sentencepiece(tmp_path):
    (tmp_path / "t.jinja").write_text(
        "{% for m in messages %}<s>{{ m.role }}:{% if m.role == 'user' %} {{ m.content }}{% else %}"
        "{% generation %} {{ m.content }}</s>{% endgeneration %}{% endif %}{% endfor %}"
    )
    tokenizer = jaxmp.load_tokenizer(checkpoint(LLAMA), chat_template=tmp_path / "t.jinja")
    (pair,) = chat_pairs(tokenizer, Chat([*RIVER, turn("user", "cat"), turn("assistant", "中 slept")]), (2,))
    assert learned_text(tokenizer, pair) == "长江。</s>中 slept</s>"


def test_a_template_that_takes_only_strings_gets_parts_joined(model_for):
    model = model_for(SIMPLE)
    pairs = examples_of(LONG, model, CASES / "odd-chats.jsonl").trained.pairs
    assert [learned_text(model.tokenizer, pair) for pair in pairs] == [
        "Welcome to the ticket desk.<|end|>That is 12 coins.<|end|>",
        "C, A, T.<|end|>",
    ]
    assert model.tokenizer.spell(pairs[1].context) == "<|start|>user\nSpell cat.<|end|>\n<|start|>assistant\n"


def test_what_a_template_leaves_out_is_named(model_for, tmp_path):
    with pytest.warns(JaxmpWarning, match="line 1, has 'tools', which the chat template leaves out"):
        examples_of(LONG, model_for(SIMPLE), write_lines(tmp_path / "a.jsonl", [{"messages": RIVER, "tools": STOCK}]))
    calls = write_lines(tmp_path / "b.jsonl", [{"messages": stock_chat("nut", None)}])
    with pytest.raises(JaxmpError, match=r"line 1, cannot be used.*leaves out 'tool_calls'.*--chat-template"):
        examples_of(LONG, model_for(SIMPLE), calls)
    with pytest.raises(JaxmpError, match="has 'tool_calls', for which this model's chat format has no place"):
        examples_of(Seq2Seq(), shared_case("llama3-meta-mp2"), calls)


def test_a_call_is_learnt_where_the_model_has_another_end_token(folder_for):
    tokenizer = jaxmp.load_tokenizer(folder_for(UNMARKED))
    pairs = chat_pairs(tokenizer, Chat(stock_chat("nut", "")), end_ids=(0,))
    assert '"arguments": {"part": "nut"}' in learned_text(tokenizer, pairs[0])
    assert learned_text(tokenizer, pairs[1]) == "There are 40.<s>"


def test_history_is_context_in_chatglms_own_format():
    model = jaxmp.load(checkpoint("chatglm2-hf"), config={"max_positions": 1024})
    tokenizer = model.tokenizer
    first, second = examples_of(LONG, model, HISTORY).trained.pairs
    history = "[Round 1]\n\n问：中国最长的河是哪条？\n\n答：长江。"
    assert first.context == tokenizer.encode(f"{history}\n\n[Round 2]\n\n问：它有多长？\n\n答：")
    assert [learned_text(tokenizer, pair) for pair in (first, second)] == ["大约六千三百公里。", "你好！"]
    assert first.answer[-1] == second.answer[-1] == tokenizer.token_to_id("</s>")


def test_chatglm3_gets_tools_calls_and_metadata_in_its_own_roles():
    tokenizer = jaxmp.load_tokenizer(checkpoint("chatglm2-hf"), family="chatglm3")
    code = "```python\ntool_call(part='bolt')\n```"
    own = [
        turn("system", "Be brief.", tools=[STOCK[0]["function"]]),
        turn("user", "How many bolts are left?"),
        turn("assistant", "Let me see."),
        turn("assistant", code, metadata="stock"),
        turn("observation", "40"),
        ANSWER,
    ]
    openai = Chat([turn("system", "Be brief."), *stock_chat("bolt", "Let me see.")], {"tools": STOCK})
    (pair,) = chat_pairs(tokenizer, openai, tuple(tokenizer.specials.stop))
    assert chat_pairs(tokenizer, Chat(own), tuple(tokenizer.specials.stop)) == [pair]
    assert json.dumps([STOCK[0]["function"]], indent=4) in tokenizer.spell(pair.context)
    wanted = f"\nLet me see.<|assistant|>stock\n{code}<|observation|>\nThere are 40.<|user|>"
    assert learned_text(tokenizer, pair).replace(" ", "") == wanted.replace(" ", "")


def test_a_completion_continues_its_prompt_as_it_stands(model_for, theirs, tmp_path):
    rendered = "<s><|start|>user\nwhy?<|end|>\n<|start|>assistant\n"
    rows = [{"prompt": "The cat", "completion": " slept"}, {"prompt": rendered, "completion": "rain<|end|>"}]
    data = write_lines(tmp_path / "a.jsonl", rows)
    plain, chat = examples_of(Seq2Seq(chat=False), model_for(MARKED), data).trained.pairs
    assert our_labels(plain)[0] == theirs("The cat slept<|end|>")["input_ids"]
    assert plain.context == theirs("The cat")["input_ids"]
    assert our_labels(chat)[0] == theirs(f"{rendered}rain<|end|>", add_special_tokens=False)["input_ids"]
    # A chat model takes a plain prompt as the user's turn, and a rendered one as it is.
    as_turn, as_it_is = examples_of(Seq2Seq(), model_for(MARKED), data).trained.pairs
    assert our_labels(as_turn) == their_labels(theirs, [turn("user", "The cat"), turn("assistant", "slept")], {}, 0)
    assert as_it_is == chat


def test_a_text_that_starts_with_bos_gets_one(model_for, tmp_path):
    model = model_for(MARKED)
    wanted = model.tokenizer.encode("The cat")
    assert wanted[:2] != [0, 0] and model.tokenizer.encode("<s>The cat") == wanted
    data = write_lines(tmp_path / "a.jsonl", [{"text": "<s>The cat<|end|>"}, {"text": "The cat"}])
    corpus = examples_of(jaxmp.tasks.LM(seq_length=8), model, data, cache=tmp_path / "cache").corpus
    assert corpus.read(0, len(corpus)).tolist() == [*wanted, 2] * 2


def test_a_model_without_a_template_says_which_format_it_got(tmp_path):
    with pytest.warns(JaxmpWarning, match=r"no chat template, so LLaMA 2's \[INST\] format.*--chat-template"):
        examples_of(Seq2Seq(), shared_case(LLAMA), write_lines(tmp_path / "a.jsonl", [{"messages": RIVER}]))


QUESTION = turn("user", "a")


@pytest.mark.parametrize(
    ("row", "message"),
    [
        ({"messages": [turn("user", [{"type": "image_url", "image_url": {}}]), ANSWER]}, "of the type 'image_url'"),
        ({"messages": [QUESTION, ANSWER], "images": ["a.png"]}, "has 'images'"),
        ({"messages": [QUESTION, turn("assistant", "b", weight=0.5)]}, "0.5 as its 'weight'"),
        ({"messages": [QUESTION, turn("assistant", "b", weight=0)]}, "No train example .* has a token to train on"),
        ({"messages": [QUESTION, turn("assistant", None)]}, "list of messages"),
        ({"messages": [QUESTION, ANSWER], "tools": "[{"}, "'tools' is not valid JSON"),
        ({"messages": [QUESTION, turn("assistant", "", tool_calls=[{"id": 1}])]}, "A tool call must be like"),
        ({"messages": [turn("system", "a"), QUESTION, ANSWER], "system": "b"}, "both a 'system' field and"),
        ({"prompt": "a", "response": "b", "history": [["a"]]}, r"\[question, answer\] pairs"),
        ({"instruction": "Double it.", "input": 0, "output": "0"}, "0 as its 'input', which must be text"),
        ({"text": "a"}, "has no 'source', only text.*--task lm"),
    ],
)
def test_refusals(row, message, model_for, tmp_path):
    with pytest.raises(JaxmpError, match=message):
        examples_of(LONG, model_for(MARKED), write_lines(tmp_path / "a.jsonl", [row]))


@pytest.mark.parametrize("row", [{"messages": [QUESTION, ANSWER]}, {"prompt": [QUESTION], "completion": [ANSWER]}])
def test_a_history_beside_a_list_of_turns_is_named(row, model_for, tmp_path):
    data = write_lines(tmp_path / "a.jsonl", [{**row, "history": [["b", "c"]]}])
    with pytest.warns(JaxmpWarning, match="'history' is left out"):
        (record,) = examples_of(LONG, model_for(MARKED), data).records
    assert record.chat.messages == [QUESTION, ANSWER]


def test_roles_count_in_any_case_and_an_unknown_one_is_named():
    typed = [{"from": role, "value": "a"} for role in ("System", "Human", "GPT", " user ", "Assistant:")]
    assert [turn["role"] for turn in read_turns(typed)] == ["system", "user", "assistant", "user", "assistant"]
    with pytest.warns(JaxmpWarning, match="The role 'Asistant' is unknown"):
        assert read_turns([turn("Asistant", "a")]) == [turn("Asistant", "a")]


def test_a_model_that_cannot_chat_reads_alpaca_but_drops_no_history_in_silence():
    model = shared_case("glm-mp1")
    records = examples_of(Seq2Seq(), model, CASES / "alpaca.json").records
    assert [record.values["source"] for record in records] == [
        "Give the plural.\nmouse",
        "Name a metal.",
        "Name a gas.",
    ]
    with pytest.raises(JaxmpError, match="line 1, has 'history', which only a chat has a place for"):
        examples_of(Seq2Seq(), model, HISTORY)
    with pytest.warns(JaxmpWarning, match="has 'history'.*left out"):
        assert len(examples_of(Seq2Seq(source_field="prompt", target_field="response"), model, HISTORY)) == 2
    with pytest.warns(JaxmpWarning, match="'input' is left out"):
        examples_of(Seq2Seq(source_field="instruction", target_field="output"), model, CASES / "alpaca.json")


def test_a_dry_run_shows_the_trained_tokens_and_writes_nothing(folder_for, tmp_path):
    rows = read_lines(CASES / "unweighted-turn.jsonl")[:1]
    rows += [{"messages": [QUESTION, turn("assistant", "b", weight=0)]}, {"source": "cat " * 999, "target": "a"}]
    data = write_lines(tmp_path / "a.jsonl", rows)
    (tmp_path / "t.jinja").write_text(SIMPLE)
    model = ["--model", checkpoint(LLAMA), "--tokenizer", folder_for(MARKED), "--chat-template", tmp_path / "t.jinja"]
    command = ["train", "--task", "seq2seq", *model, "--data", data, "--dry-run"]
    result = json.loads(run(main, *command, "--out", tmp_path / "run", "--json").stdout)
    assert result == {
        "first_example": "<|start|>user\nWhat is 6 times 7?<|end|>\n<|start|>assistant\nIt is 48.<|end|>\n"
        "<|start|>user\nCheck again.<|end|>\n<|start|>assistant\n⟦It is 42.<|end|>⟧",
        "examples": 3,
        "truncated_sources": 1,
        "truncated_targets": 0,
        "unknown_tokens": 0,
        "without_target": 1,
    }
    assert result["first_example"] in run(main, *command).stdout
    assert not (tmp_path / "run").exists()


@pytest.mark.slow
def test_generate_uses_the_format_that_the_run_was_trained_with(tmp_path):
    pairs = write_lines(tmp_path / "pairs.jsonl", [{"source": "cat", "target": "slept", "id": 7, "prediction": "old"}])
    chats = write_lines(tmp_path / "chats.jsonl", [{"messages": [turn("user", "cat"), turn("assistant", "slept")]}])
    options = {"steps": 1, "batch_size": 1, "progress": False}
    model = jaxmp.load(checkpoint(LLAMA))

    def generated(name, *arguments):
        result = run(main, "generate", "--model", tmp_path / name, "--max-new-tokens", 4, *arguments)
        return result.stdout.strip(), result.stderr

    def answer_to(prompt):
        return complete(model, [prompt], max_new_tokens=4)[0].strip()

    Seq2Seq(prompt="Q: {source} A:").train(model, pairs, out=tmp_path / "prompted", **options)
    text, notice = generated("prompted", "cat")
    assert text == answer_to("Q: cat A:") != answer_to("cat") and "Using the run's prompt, 'Q: {source} A:'" in notice
    assert generated("prompted", "Q: cat A:")[0] == text
    assert generated("prompted", "cat", "--template", "{source}")[0] == answer_to("cat")
    limits = ["--max-new-tokens", 4, "--max-eval-examples", 1, "--mesh", "model=1"]
    run(main, "eval", "--model", tmp_path / "prompted", "--data", pairs, *limits, "--predictions", tmp_path / "p.jsonl")
    row = {"source": "cat", "target": "slept", "id": 7, "prediction.1": "old", "prediction": text}
    assert read_lines(tmp_path / "p.jsonl") == [row]

    Seq2Seq().train(model, chats, out=tmp_path / "chatted", **options)
    assert generated("chatted", "cat")[0] == answer_to([turn("user", "cat")]) != answer_to("cat")
    assert generated("chatted", "cat", "--no-chat")[0] == answer_to("cat")


@pytest.mark.slow
def test_a_run_notices_changed_weights_unless_the_first_release_started_it(tmp_path):
    def train(weight, out, steps):
        messages = [QUESTION, ANSWER, QUESTION, turn("assistant", "b", weight=weight), QUESTION, turn("assistant", "c")]
        data = write_lines(tmp_path / "a.jsonl", [{"messages": messages}])
        return Seq2Seq().train(jaxmp.load(checkpoint(LLAMA)), data, out=out, steps=steps, batch_size=1, progress=False)

    train(1, tmp_path / "run", 1)
    with pytest.raises(JaxmpError, match="different data: the examples differ"):
        train(0, tmp_path / "run", 2)
    # That release trained on every turn, and stored no hash of the trained tokens.
    old = shutil.copytree(tmp_path / "run", tmp_path / "old")
    manifest = read_json(old / "checkpoints" / "1" / "jaxmp.json")
    del manifest["run"]["identity"]["data"]["trained_tokens"], manifest["checksum"]
    (old / "checkpoints" / "1" / "jaxmp.json").write_text(json.dumps(manifest))
    with pytest.warns(JaxmpWarning, match="goes on with the corrected examples"):
        assert train(0, old, 2)["step"] == 2
