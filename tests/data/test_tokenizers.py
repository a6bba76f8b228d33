"""Against upstream's recorded outputs. test_hub compares the released vocabularies with transformers."""

import json
import shutil

import pytest
from sentencepiece.sentencepiece_model_pb2 import ModelProto

import jaxmp
from jaxmp import JaxmpError
from jaxmp.models.blanks import blank_context
from jaxmp.tasks.blanks import fill_blanks
from tests.helpers import GLM_TOKENIZER, REFERENCE, checkpoint, read_json

GLM = read_json(REFERENCE / "glm-tokenizer" / "expected.json")
USER = [{"role": "user", "content": "Hello world"}]


def recorded_tokenizer(case):
    return read_json(REFERENCE / case / "case.json")["tokenizer"]


@pytest.mark.parametrize("case", ["llama2-meta-mp2", "llama3-meta-mp2", "chatglm-hf", "chatglm2-hf"])
def test_recorded_examples(case):
    recorded = recorded_tokenizer(case)
    tokenizer = jaxmp.load_tokenizer(checkpoint(case))
    for example in recorded["examples"]:
        assert tokenizer.encode(example["text"]) == example["ids"]
        assert tokenizer.decode(example["ids"]) == example["text"]
    if chat := recorded.get("chat_example"):
        assert tokenizer.encode_chat(chat["messages"]) == chat["ids"]


@pytest.mark.parametrize(("case", "size"), [("llama2-meta-mp2", 384), ("llama3-meta-mp2", 384 + 256)])
def test_llamas_special_ids_and_size(case, size):
    recorded = recorded_tokenizer(case)
    tokenizer = jaxmp.load_tokenizer(checkpoint(case))
    assert list(tokenizer.specials.stop) == recorded["stop_ids"]
    assert tokenizer.specials.roles["bos"] == recorded["bos_id"]
    assert tokenizer.specials.roles["eos"] == recorded["eos_id"]
    assert len(tokenizer) == size


@pytest.mark.parametrize("case", ["chatglm-hf", "chatglm2-hf"])
def test_chatglms_stop_id_and_size(case):
    tokenizer = jaxmp.load_tokenizer(checkpoint(case))
    assert list(tokenizer.specials.stop) == [read_json(checkpoint(case) / "config.json")["eos_token_id"]]
    assert len(tokenizer) == recorded_tokenizer(case)["size_with_special_tokens"]


def test_glm_texts():
    tokenizer = jaxmp.load_tokenizer(GLM_TOKENIZER)
    for example in GLM["texts"]:
        assert tokenizer.encode(example["text"]) == example["ids"]
        assert tokenizer.decode(example["ids"]) == example["decoded"]
    hub = jaxmp.load_tokenizer(checkpoint("glm-hf"))
    for example in GLM["huggingface"]["texts"]:
        assert hub.encode(example["text"]) == example["ids"]
    assert not hub.allowed_ids(384)[361:].any() and hub.allowed_ids(384)[:361].all()


@pytest.mark.parametrize(
    ("flags", "options"),
    [
        ("task_mask", {}),
        ("task_mask+fix_command_token", {"fix_command_token": True}),
        ("no_task_mask", {"task_mask": False}),
    ],
)
def test_glm_command_ids(flags, options):
    tokenizer, recorded = jaxmp.load_tokenizer(GLM_TOKENIZER, **options), GLM["command_ids"][flags]
    assert {name: tokenizer.token_to_id(GLM["command_text"][name]) for name in recorded["ids"]} == recorded["ids"]
    # Without task masks, upstream's own count leaves out its last id.
    assert len(tokenizer) == max(recorded["ids"].values()) + 1


BERT_WORDS = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", "a"]
ROBERTA_WORDS = ["<s>", "<pad>", "</s>", "<unk>", "a", "<mask>"]


@pytest.mark.parametrize(
    ("words", "task_mask", "roles", "stop"),
    [
        (BERT_WORDS, None, {"eos": 0, "cls": 2, "mask": 4, "sop": 6, "gmask": None, "smask": None}, 7),
        (ROBERTA_WORDS, True, {"eos": 2, "cls": 0, "mask": 5, "sop": 6, "gmask": 8, "smask": 9}, 7),
        (["a", "<|endoftext|>"], None, {"eos": 1, "cls": 4, "mask": 5, "sop": 2, "gmask": 8, "smask": 9}, 3),
    ],
    ids=["bert", "roberta", "gpt2"],
)
def test_glm_commands_over_english_vocabularies(words, task_mask, roles, stop, tmp_path):
    if words is BERT_WORDS:
        (tmp_path / "vocab.txt").write_text("\n".join(words))
    else:
        (tmp_path / "vocab.json").write_text(json.dumps({word: index for index, word in enumerate(words)}))
        (tmp_path / "merges.txt").write_text("#version: 0.2\n")
    specials = jaxmp.load_tokenizer(tmp_path, family="glm", task_mask=task_mask).specials
    assert specials.roles == {**roles, "pad": roles["eos"]}
    assert list(specials.stop) == [stop]


def test_llama_3_reads_special_spellings_as_text():
    tokenizer = jaxmp.load_tokenizer(checkpoint("llama3-meta-mp2"))
    assert max(tokenizer.encode("<|eot_id|>")[1:]) < 384
    assert tokenizer.decode([39, 393]) == "H<|eot_id|>" and tokenizer.decode([39, 393], skip_special_tokens=True) == "H"


def test_llama_2_chat():
    tokenizer = jaxmp.load_tokenizer(checkpoint("llama2-meta-mp2"))
    chat = [{"role": role, "content": role[0]} for role in ("system", "user", "assistant", "user")]
    first = tokenizer.encode("[INST] <<SYS>>\ns\n<</SYS>>\n\nu [/INST] a ")
    assert tokenizer.encode_chat(chat) == [*first, 2, *tokenizer.encode("[INST] u [/INST]")]
    with pytest.raises(JaxmpError, match="ending with the user"):
        tokenizer.encode_chat(chat[:3])


def test_chatglm_rounds():
    tokenizer = jaxmp.load_tokenizer(checkpoint("chatglm-hf"))
    assert tokenizer.encode_chat(USER) == tokenizer.encode("Hello world")
    chat = [{"role": role, "content": role[0]} for role in ("user", "assistant", "user")]
    assert tokenizer.encode_chat(chat) == tokenizer.encode("[Round 0]\n问：u\n答：a\n[Round 1]\n问：u\n答：")


def test_chatglm_with_image_tokens(tmp_path):
    shutil.copy(checkpoint("chatglm-hf") / "ice_text.model", tmp_path)
    (tmp_path / "tokenizer_config.json").write_text('{"tokenizer_class": "ChatGLMTokenizer"}')
    tokenizer, ids = jaxmp.load_tokenizer(tmp_path), jaxmp.load_tokenizer(checkpoint("chatglm-hf")).encode("Hello")
    assert tokenizer.encode("Hello") == [index + 20000 for index in ids]
    assert not tokenizer.allowed_ids(20484)[:20000].any()


@pytest.fixture
def text_pieces_only(tmp_path):
    """ice_text.model as GLM-130B and the first ChatGLM-6B have it."""
    model = ModelProto.FromString((checkpoint("chatglm-hf") / "ice_text.model").read_bytes())
    del model.pieces[140:]
    model.trainer_spec.byte_fallback = False
    (tmp_path / "ice_text.model").write_bytes(model.SerializeToString())
    return tmp_path / "ice_text.model"


def test_the_first_chatglm_gets_its_special_pieces_on_loading(text_pieces_only):
    tokenizer = jaxmp.load_tokenizer(text_pieces_only)
    for example in read_json(REFERENCE / "chatglm-hf" / "case.json")["tokenizer"]["examples"]:
        assert tokenizer.encode(example["text"]) == example["ids"]


@pytest.mark.slow
def test_glm_130b_fills_one_blank_at_a_time(text_pieces_only, tmp_path):
    sizes = {"vocab_size": 20150, "hidden_size": 16, "num_heads": 2, "num_layers": 1, "mlp_size": 8}
    jaxmp.save(jaxmp.init(jaxmp.models.preset("glm-130b", **sizes, init_std=1.0).build), tmp_path / "out")
    model = jaxmp.load(tmp_path / "out", tokenizer=text_pieces_only)
    assert (model.config.sop_token_id, model.config.eos_token_id) == (20144, (20145, 20002))
    context, lengths = blank_context(model.tokenizer, "a [MASK]a [MASK]a"), {"min_new_tokens": 2, "max_new_tokens": 2}
    a = [20005, 20139]
    assert context == [*a, 20140, *a, 20140, *a, 20002]
    first = jaxmp.generate(model, [[*context, 20144]], **lengths).ids[0].tolist()
    second = jaxmp.generate(model, [[*a, *first, *context[3:], 20144]], **lengths).ids[0].tolist()
    assert fill_blanks(model, model.tokenizer, context, **lengths) == [a, first, a, second, [*a, 20002]]


def test_chatglm3_and_glm4_roles(tmp_path):
    third = jaxmp.load_tokenizer(checkpoint("chatglm2-hf"), family="chatglm3")
    newline, text = (third.encode(piece, add_special_tokens=False) for piece in ("\n", "Hello world"))
    assert third.encode_chat(USER) == [385, 387, 390, *newline, *text, 391]
    assert list(third.specials.stop) == [2, 390, 392]

    shutil.copy(checkpoint("llama3-meta-mp2") / "tokenizer.model", tmp_path)
    names = [
        "<|endoftext|>",
        "[MASK]",
        "[gMASK]",
        "[sMASK]",
        "<sop>",
        "<eop>",
        "<|system|>",
        "<|user|>",
        "<|assistant|>",
    ]
    added = {str(384 + index): {"content": name} for index, name in enumerate(names)}
    (tmp_path / "tokenizer_config.json").write_text(
        json.dumps({"tokenizer_class": "ChatGLM4Tokenizer", "added_tokens_decoder": added})
    )
    fourth = jaxmp.load_tokenizer(tmp_path)
    assert fourth.encode("Hello world") == [386, 388, 39, 324, 260, 367]
    assert fourth.encode_chat(USER) == [386, 388, 391, 198, 39, 324, 260, 367, 392]


def test_a_chat_template_runs_in_a_sandbox(tmp_path):
    shutil.copy(checkpoint("llama2-meta-mp2") / "tokenizer.model", tmp_path)
    (tmp_path / "chat_template.jinja").write_text("{{ messages.__class__.__mro__ }}")
    with pytest.raises(JaxmpError, match=r"chat template failed.*unsafe"):
        jaxmp.load_tokenizer(tmp_path).encode_chat(USER)


def test_a_word_list_as_windows_saves_it(tmp_path):
    (tmp_path / "VOCAB.TXT").write_bytes(
        "\ufeff[PAD]\r\n[UNK]\r\n[CLS]\r\n[SEP]\r\ncat \r\n##s\r\n好\r\n  \r\n".encode()
    )
    tokenizer = jaxmp.load_tokenizer(tmp_path / "VOCAB.TXT")
    assert (len(tokenizer), tokenizer.encode("Cats 好 dog")) == (7, [2, 4, 5, 6, 1, 3])


def test_mistakes(tmp_path):
    tokenizer = jaxmp.load_tokenizer(GLM_TOKENIZER)
    for action, message in [
        (lambda: tokenizer.decode([5, 380]), "has no id 380"),
        (lambda: tokenizer.decode([-100]), "has no id -100"),
        (lambda: tokenizer.decode([[1, 2]]), "one row"),
        (lambda: tokenizer.encode("a\udce5"), "not valid Unicode"),
        (lambda: tokenizer.encode(["a"]), "one string"),
        (lambda: tokenizer.encode_chat(USER), "no chat template"),
        (lambda: jaxmp.load_tokenizer(GLM_TOKENIZER, family="gml"), "Did you mean 'glm'"),
    ]:
        with pytest.raises(JaxmpError, match=message):
            action()
    with pytest.raises(FileNotFoundError, match="holds no tokenizer"):
        jaxmp.load_tokenizer(checkpoint("glm-mp1"))


SPACED_TEXTS = ["the cat", "<s>the cat</s>slept", "a</s> the cat <s>", "a\n</s>\nthe"]


@pytest.mark.parametrize("file", ["tokenizer.model", "tokenizer.json"])
@pytest.mark.parametrize("settings", [{"legacy": False}, {"legacy": False, "add_prefix_space": False}], ids=str)
def test_llamas_leading_spaces_follow_its_config(settings, file, tmp_path):
    transformers = pytest.importorskip("transformers")
    shutil.copy(checkpoint("llama2-meta-mp2") / "tokenizer.model", tmp_path)
    config = {"tokenizer_class": "LlamaTokenizer", "add_bos_token": True, "legacy": True}
    (tmp_path / "tokenizer_config.json").write_text(json.dumps(config))
    if file == "tokenizer.json":  # as it was saved with the other setting
        transformers.AutoTokenizer.from_pretrained(tmp_path).save_pretrained(tmp_path)
    (tmp_path / "tokenizer_config.json").write_text(json.dumps(config | settings))
    ours, theirs = jaxmp.load_tokenizer(tmp_path), transformers.AutoTokenizer.from_pretrained(tmp_path)
    for text in [*SPACED_TEXTS, " the cat"]:
        assert ours.encode(text, add_special_tokens=False) == theirs.encode(text, add_special_tokens=False), text
    assert ours.encode("the cat") == theirs.encode("the cat") and ours.decode(ours.encode("the cat")) == "the cat"


def test_a_sentencepiece_model_whose_special_tokens_only_its_config_declares(tmp_path):
    """As Yi's."""
    model = ModelProto.FromString((checkpoint("llama2-meta-mp2") / "tokenizer.model").read_bytes())
    model.pieces[1].piece = model.trainer_spec.bos_piece = "<|startoftext|>"
    model.pieces[2].piece = model.trainer_spec.eos_piece = "<|endoftext|>"
    (tmp_path / "tokenizer.model").write_bytes(model.SerializeToString())
    names = {0: "<unk>", 1: "<|startoftext|>", 2: "<|endoftext|>", 384: "<|im_start|>", 385: "<|im_end|>"}
    config = {
        "tokenizer_class": "LlamaTokenizer",
        "added_tokens_decoder": {index: {"content": name, "special": True} for index, name in names.items()},
        "chat_template": "{% for m in messages %}<|im_start|>{{ m.role }}\n{{ m.content }}<|im_end|>\n{% endfor %}",
        **{"bos_token": names[1], "eos_token": names[385], "add_bos_token": False, "legacy": False},
    }
    (tmp_path / "tokenizer_config.json").write_text(json.dumps(config))
    ours, theirs = (
        jaxmp.load_tokenizer(tmp_path),
        pytest.importorskip("transformers").AutoTokenizer.from_pretrained(tmp_path),
    )
    assert ours.encode_chat(USER) == theirs.apply_chat_template(USER)["input_ids"]
    assert ours.encode("a<|endoftext|>") == theirs.encode("a<|endoftext|>") and list(ours.specials.stop) == [385]


def test_gpt2s_files_with_add_bos_token(tmp_path):
    (tmp_path / "vocab.json").write_text(json.dumps({"a": 0, "<|endoftext|>": 1}))
    (tmp_path / "merges.txt").write_text("#version: 0.2\n")
    (tmp_path / "tokenizer_config.json").write_text('{"tokenizer_class": "GPT2Tokenizer", "add_bos_token": true}')
    theirs = pytest.importorskip("transformers").AutoTokenizer.from_pretrained(tmp_path)
    assert jaxmp.load_tokenizer(tmp_path).encode("a") == theirs.encode("a") == [1, 0]
