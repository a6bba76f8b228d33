"""The fields of tokenizer_config.json, against transformers."""

import inspect
import json
import re
import shutil

import pytest

import jaxmp
from jaxmp import JaxmpError, JaxmpWarning
from jaxmp.data.tokenizers.config_fields import HARMLESS, REFUSED, USED
from tests.helpers import checkpoint, edit_json

transformers = pytest.importorskip("transformers")

TEXTS = ["Thé cat 中文 sat .", "the <x> cat<x>sat  <x>", "concat cats"]
WORDS = [
    *("[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", "the", "The", "thé", "Thé", "cat", "sat", "con"),
    *("##cat", "##s", "中", "文", "##文", ".", "<", ">", "x"),
]


def bert(folder):
    (folder / "vocab.txt").write_text("\n".join(WORDS))
    return {"tokenizer_class": "BertTokenizer", "do_lower_case": True}


def gpt2(folder):
    from tokenizers.pre_tokenizers import ByteLevel

    tokens = [*sorted(ByteLevel.alphabet()), "at", "cat", "Ġcat", "<|endoftext|>"]
    (folder / "vocab.json").write_text(json.dumps({token: index for index, token in enumerate(tokens)}))
    (folder / "merges.txt").write_text("#version: 0.2\na t\nc at\nĠ cat\n")
    return {"tokenizer_class": "GPT2Tokenizer"}


def llama(folder):
    shutil.copy(checkpoint("llama2-meta-mp2") / "tokenizer.model", folder)
    return {"tokenizer_class": "LlamaTokenizer", "legacy": False, "add_bos_token": True}


def write(kind, folder, *, as_json=False):
    """Returns the config's path. Every kind has the added token <x>."""
    file = folder / "tokenizer_config.json"
    config = kind(folder)
    file.write_text(json.dumps(config))
    theirs = transformers.AutoTokenizer.from_pretrained(folder)
    theirs.add_tokens(transformers.AddedToken("<x>", special=True, normalized=False))
    if as_json:
        theirs.backend_tokenizer.save(str(folder / "tokenizer.json"))
    added = {len(theirs) - 1: {"content": "<x>", "special": True, "normalized": False}}
    file.write_text(json.dumps(config | {"added_tokens_decoder": added}))
    return file


def their_ids(folder):
    return transformers.AutoTokenizer.from_pretrained(folder)(TEXTS)["input_ids"]


@pytest.mark.parametrize("as_json", [False, True], ids=["own files", "tokenizer.json"])
@pytest.mark.parametrize(
    ("kind", "change"),
    [
        (bert, {"do_lower_case": False}),
        (bert, {"strip_accents": False}),
        (bert, {"tokenize_chinese_chars": False}),
        (bert, {"additional_special_tokens": ["cat"]}),
        (gpt2, {"add_prefix_space": True}),
        (gpt2, {"extra_special_tokens": {"image_token": "at"}}),
        *((kind, flag) for kind in (gpt2, llama) for flag in ("lstrip", "rstrip", "single_word")),
    ],
    ids=lambda value: getattr(value, "__name__", str(value)),
)
def test_a_field_that_changes_the_ids_is_followed(kind, change, as_json, tmp_path):
    file = write(kind, tmp_path, as_json=as_json)
    before = their_ids(tmp_path)
    if isinstance(change, str):
        added = json.loads(file.read_text())["added_tokens_decoder"]
        change = {"added_tokens_decoder": {index: token | {change: True} for index, token in added.items()}}
    edit_json(file, **change)
    ours = jaxmp.load_tokenizer(tmp_path)
    assert [ours.encode(text) for text in TEXTS] == their_ids(tmp_path) != before


def test_t5s_sentinels_are_found_inside_words_whatever_an_old_config_says(tmp_path):
    shutil.copy(checkpoint("llama2-meta-mp2") / "tokenizer.model", tmp_path / "spiece.model")
    added = {"483": {"content": "<extra_id_0>", "special": True, "single_word": True, "lstrip": True, "rstrip": True}}
    config = {"tokenizer_class": "T5Tokenizer", "added_tokens_decoder": added, "sp_model_kwargs": {"alpha": 0.1}}
    (tmp_path / "tokenizer_config.json").write_text(json.dumps(config))
    assert 483 in jaxmp.load_tokenizer(tmp_path).encode("the<extra_id_0>cat")


def test_gpt2s_files_with_add_eos_token(tmp_path):
    edit_json(write(gpt2, tmp_path), add_eos_token=True)
    assert jaxmp.load_tokenizer(tmp_path).encode(TEXTS[0]) == their_ids(tmp_path)[0]
    assert their_ids(tmp_path)[0][-1] == 259


@pytest.mark.parametrize(("kind", "wanted"), [(bert, "the cat."), (gpt2, "the cat .")])
def test_spaces_are_cleaned_up_except_after_bpe(kind, wanted, tmp_path):
    edit_json(write(kind, tmp_path), clean_up_tokenization_spaces=True)
    ours, theirs = jaxmp.load_tokenizer(tmp_path), transformers.AutoTokenizer.from_pretrained(tmp_path)
    ids = ours.encode("the cat .", add_special_tokens=False)
    assert ours.decode(ids) == theirs.decode(ids) == wanted


def test_every_field_that_transformers_reads_is_sorted():
    kinds = [getattr(transformers, f"{name}Tokenizer") for name in ("Bert", "GPT2", "Roberta", "T5", "Llama")]
    fields = {name for kind in kinds for name in inspect.signature(kind.__init__).parameters}
    for base in (transformers.PreTrainedTokenizerBase, transformers.TokenizersBackend):
        fields |= set(re.findall(r'kwargs\.(?:pop|get|setdefault)\(\s*"(\w+)"', inspect.getsource(base.__init__)))
    never_saved = {"self", "kwargs", "vocab", "merges", "unk_id", "post_processor", "gguf_file", "files_loaded"}
    never_saved |= {"tokenizer", "tokenizer_object", "tokenizer_padding", "tokenizer_truncation"}
    fields = {name for name in fields - never_saved if not name.endswith("_token") and not name.startswith("_")}
    assert len(fields) > 25
    assert fields - {*USED, *HARMLESS, *REFUSED} == set()


def test_what_is_not_followed_is_named(tmp_path):
    file = write(gpt2, tmp_path)
    edit_json(file, use_magic=True)
    with pytest.warns(JaxmpWarning, match="has use_magic, which jaxmp does not know"):
        jaxmp.load_tokenizer(tmp_path)
    edit_json(file, drop=["use_magic"], pad_token="<new>")
    with pytest.warns(JaxmpWarning, match="names <new> as special, but no file gives an id"):
        assert jaxmp.load_tokenizer(tmp_path).token_to_id("<new>") is None
    edit_json(file, split_special_tokens=True)
    with pytest.raises(JaxmpError, match="sets split_special_tokens"):
        jaxmp.load_tokenizer(tmp_path)
    (tmp_path / "jaxmp_tokenizer.json").write_text('{"family": "plain"}')  # as a checkpoint holds it
    assert jaxmp.load_tokenizer(tmp_path).encode("cat") == [257]
