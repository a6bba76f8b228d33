"""Released weights and vocabularies, against transformers."""

import json
import shutil

import numpy as np
import pytest

import jaxmp
from jaxmp.converters.source import open_checkpoint
from jaxmp.data.padding import pad_rows
from jaxmp.tasks.complete import complete
from tests.helpers import assert_close, convert, mesh, share, texts
from tests.oracles import call, new_tokens, torch, transformers

pytestmark = [pytest.mark.hub, pytest.mark.slow]

SMOL, FLAN, T5 = "HuggingFaceTB/SmolLM2-135M-Instruct", "google/flan-t5-small", "google-t5/t5-small"
GPT2, BERT = "openai-community/gpt2", "google-bert/bert-base-uncased"
TEXTS = [
    "Hello world, isn't it 12345?",
    "  two spaces\nand a\ttab ",
    "naïve CAFÉ 你好 🙂",
    "a [MASK] b <|endoftext|> c",
    "",
]


def download(name):
    try:
        return open_checkpoint(name, headers_only=True).folder
    except FileNotFoundError as error:
        pytest.skip(str(error))


def test_smollm2_on_eight_devices(tmp_path):
    """9 heads and 3 key/value heads."""
    theirs = transformers.AutoModelForCausalLM.from_pretrained(download(SMOL), dtype=torch.float32)
    convert(SMOL, tmp_path / "out")
    model = jaxmp.load(tmp_path / "out", mesh=mesh("1x8"))
    assert share(model.layers.block.attention.key.weight[...]) == 1 / 8
    chat = [{"role": "user", "content": "What is the capital of France?"}]
    ids = np.array([model.tokenizer.encode_chat(chat)])
    tokenizer = transformers.AutoTokenizer.from_pretrained(download(SMOL))
    assert ids[0].tolist() == tokenizer.apply_chat_template(chat, add_generation_prompt=True)["input_ids"]
    # Its logits reach 35, where float32 itself has steps of 4e-6.
    assert_close(model(ids).logits, call(theirs, input_ids=ids).logits, atol=5e-4)
    for options in ({}, {"num_beams": 3, "no_repeat_ngram_size": 3}):
        out = jaxmp.generate(model, ids, max_new_tokens=16, **options)
        assert texts(out) == new_tokens(theirs, ids, max_new_tokens=16, **options)[0]
    assert "Paris" in model.tokenizer.decode(texts(out)[0])


@pytest.mark.parametrize(("name", "shape", "beams"), [(FLAN, "1x4", 3), (T5, "1x1", 1)])
def test_t5(name, shape, beams):
    theirs = transformers.T5ForConditionalGeneration.from_pretrained(download(name))
    model = jaxmp.load(name, mesh=mesh(shape))
    prompts = ["translate English to German: The house is wonderful.", "summarize: " + "The cat sat on the mat. " * 20]
    ids, mask = pad_rows([model.tokenizer.encode(prompt) for prompt in prompts])
    inputs = {"input_ids": ids, "attention_mask": mask, "decoder_input_ids": ids[:, :7].copy()}
    assert_close(model(**inputs).logits, call(theirs, **inputs).logits, atol=5e-4)
    wanted, _ = new_tokens(theirs, ids, mask, max_new_tokens=16, num_beams=beams)
    answers = complete(model, prompts, max_new_tokens=16, num_beams=beams)
    assert answers == [model.tokenizer.decode(row) for row in wanted] and answers[0].startswith("Das Haus")


def test_gpt2():
    theirs, model = transformers.GPT2LMHeadModel.from_pretrained(download(GPT2)), jaxmp.load(GPT2, mesh=mesh("1x2"))
    ids = np.array([model.tokenizer.encode("The capital of France is")])
    assert_close(model(ids).logits, call(theirs, input_ids=ids).logits, atol=5e-4)
    assert texts(jaxmp.generate(model, ids, max_new_tokens=8)) == new_tokens(theirs, ids, max_new_tokens=8)[0]


def test_bert():
    theirs, model = transformers.BertForPreTraining.from_pretrained(download(BERT)), jaxmp.load(BERT, mesh=mesh("1x8"))
    ids = np.array([model.tokenizer.encode("The capital of France is [MASK].")])
    out, wanted = model(ids), call(theirs, input_ids=ids)
    assert_close(out.logits, wanted.prediction_logits, atol=5e-4)
    assert_close(out.class_logits, wanted.seq_relationship_logits)
    assert model.tokenizer.decode([np.asarray(out.logits)[0, 6].argmax()]) == "paris"


@pytest.mark.parametrize(
    ("name", "file"),
    [(SMOL, ""), (FLAN, ""), (FLAN, "spiece.model"), (GPT2, ""), (GPT2, "vocab.json"), (BERT, ""), (BERT, "vocab.txt")],
)
def test_vocabularies(name, file):
    theirs, ours = (
        transformers.AutoTokenizer.from_pretrained(download(name)),
        jaxmp.load_tokenizer(download(name) / file),
    )
    assert len(ours) == len(theirs)
    for text in [*TEXTS, "The <extra_id_0> walks in <extra_id_1> park"]:
        assert ours.encode(text) == theirs.encode(text), text
    assert ours.decode(ours.encode("the river, a stone.")) == "the river, a stone."


def test_glms_commands_over_english_vocabularies(tmp_path):
    # RoBERTa's vocabulary is GPT-2's, renumbered, with these around it.
    words = [
        *list(json.loads((download(GPT2) / "vocab.json").read_text())),
        "madeupword0",
        "madeupword1",
        "madeupword2",
    ]
    roberta = {word: index for index, word in enumerate(["<s>", "<pad>", "</s>", "<unk>", *words, "<mask>"])}
    (tmp_path / "roberta-vocab.json").write_text(json.dumps(roberta))
    shutil.copy(download(GPT2) / "merges.txt", tmp_path / "roberta-merges.txt")
    commands = ["[CLS]", "[SEP]", "[MASK]", "[UNK]", "<|startofpiece|>", "<|endofpiece|>", "[gMASK]", "[sMASK]"]
    for path, end, ids, size in [
        (download(GPT2) / "vocab.json", 50256, [50259, 50261, 50260, 50262, 50257, 50258, 50263, 50264], 50265),
        (tmp_path / "roberta-vocab.json", 2, [0, 2, 50264, 3, 50265, 50266, None, None], 50267),
        (download(BERT) / "vocab.txt", 0, [101, 102, 103, 100, 30522, 30523, None, None], 30524),
    ]:
        tokenizer = jaxmp.load_tokenizer(path, family="glm")
        assert ([tokenizer.token_to_id(token) for token in commands], len(tokenizer)) == (ids, size)
        assert tokenizer.specials.roles["eos"] == end
        assert tokenizer.encode("the [MASK] river") == [*tokenizer.encode("the"), ids[2], *tokenizer.encode(" river")]
