"""Finding a tokenizer's files, and telling its format and family from them."""

import dataclasses
import os
import tempfile
from collections.abc import Mapping, Sequence
from functools import partial
from pathlib import Path

from jaxmp.data.files import decode_text, parse_json, read_bytes, read_json, read_text, write_json
from jaxmp.data.hub import Source, locate
from jaxmp.data.tokenizers import vocabularies
from jaxmp.data.tokenizers.base import Settings, Specials, Tokenizer
from jaxmp.data.tokenizers.chat_template import ChatTemplate
from jaxmp.data.tokenizers.config_fields import check_fields
from jaxmp.data.tokenizers.declared import follow_config
from jaxmp.data.tokenizers.families import FAMILIES, SOP, Parts, spelling_in
from jaxmp.data.tokenizers.glm_tools import with_glm_tool_use
from jaxmp.errors import JaxmpError, unknown
from jaxmp.paths import PathName, local_path
from jaxmp.types import Json

MODEL_FILES = ("spiece.model", "cog-pretrain.model", "ice_text.model", "tokenizer.model")
# The first that exists is used. T5's tokenizer.json treats white space differently from its spiece.model.
VOCABULARY_FILES = (
    "spiece.model",
    "tokenizer.json",
    "cog-pretrain.model",
    "ice_text.model",
    "tokenizer.model",
    "vocab.json",
    "vocab.txt",
)
_JSON_SETTINGS_FILES = ("tokenizer_config.json", "special_tokens_map.json", "added_tokens.json")
_TEMPLATE_FILES = {"default": "chat_template.jinja", "tool_use": "additional_chat_templates/tool_use.jinja"}
_SETTINGS_FILES = (*_JSON_SETTINGS_FILES, *_TEMPLATE_FILES.values())
FILES = (*VOCABULARY_FILES, "merges.txt", *_SETTINGS_FILES)
SAVED_SETTINGS = "jaxmp_tokenizer.json"

_MOST_ADDED_TOKENS = 100_000
_IMAGE_TOKENS = 20_000  # the embedding tables of GLM-130B and the first ChatGLM-6B start with these


def has_tokenizer(folder: Path) -> bool:
    return any((folder / name).exists() for name in VOCABULARY_FILES)


def open_tokenizer(source: Source, architecture: str | None = None, **settings: object) -> Tokenizer:
    """The tokenizer in a folder, a vocabulary file or a Hub model, as a model of `architecture` uses it.

    `settings` are fields of `Settings`. None counts as not given.
    """
    path = locate(source, [*FILES, "tokenizer/*"])
    chosen = {name: value for name, value in settings.items() if value is not None}
    for folder in (path / "tokenizer", path):
        if (folder / SAVED_SETTINGS).is_file():
            return _build(_read_folder(folder), folder, architecture, read_json(folder / SAVED_SETTINGS) | chosen)
    if path.is_dir() and not has_tokenizer(path):
        raise FileNotFoundError(
            f"{path} holds no tokenizer: none of {', '.join(VOCABULARY_FILES)}. Give the tokenizer's own file "
            "or folder (to convert_torch_ckpt, with --tokenizer)."
        )
    files = _read_folder(path) if path.is_dir() else _read_file(path)
    return _checked(_build(files, path, architecture, chosen), path if path.is_dir() else path.parent)


def save_tokenizer(tokenizer: Tokenizer, folder: Path) -> None:
    """Write its files, unchanged, and its settings to the new folder `folder`."""
    folder.mkdir()
    for name, data in tokenizer.files.items():
        (folder / name).parent.mkdir(exist_ok=True)
        (folder / name).write_bytes(data)
    write_json(folder / SAVED_SETTINGS, dataclasses.asdict(tokenizer.settings))


def with_chat_template(tokenizer: Tokenizer | None, file: PathName) -> Tokenizer:
    """`tokenizer` with the Jinja template in `file` as its only one."""
    if tokenizer is None:
        raise JaxmpError("A chat template needs a tokenizer, and the model has none. Give one with --tokenizer PATH.")
    path = local_path(file)
    template = read_text(path)
    if path.suffix == ".json" or "messages" not in template:
        raise JaxmpError(f"{path} is not a chat template. Give a file of Jinja text, such as chat_template.jinja.")
    files = {name: data for name, data in tokenizer.files.items() if name not in _TEMPLATE_FILES.values()}
    files[_TEMPLATE_FILES["default"]] = template.encode()
    return _build(files, path.parent, None, dataclasses.asdict(tokenizer.settings))


def with_settings_from(tokenizer: Tokenizer, folder: Path) -> Tokenizer:
    """`tokenizer`'s vocabulary, with any special tokens and chat templates that `folder` has in place of its own."""
    theirs = _read_folder(folder, _SETTINGS_FILES)
    if not theirs:
        return tokenizer
    files = dict(tokenizer.files)
    if _parsed(theirs, folder, "tokenizer_config.json").get("chat_template"):
        files = {name: data for name, data in files.items() if name not in _TEMPLATE_FILES.values()}
    return _checked(_build(files | theirs, folder, None, dataclasses.asdict(tokenizer.settings)), folder)


def as_tokenizer(value: object, architecture: str | None = None, **settings: object) -> Tokenizer | None:
    """A user's `tokenizer=` argument: ours, a path or Hub name, or one of transformers'."""
    if value is None or isinstance(value, Tokenizer):
        return value
    if isinstance(value, str | os.PathLike):
        return open_tokenizer(value, architecture, **settings)
    if not hasattr(value, "save_pretrained"):
        raise JaxmpError(f"tokenizer must come from jaxmp.load_tokenizer, or be a path, not {type(value).__name__}.")
    with tempfile.TemporaryDirectory() as folder:
        value.save_pretrained(folder)
        return open_tokenizer(folder, architecture, **settings)


def _checked(tokenizer: Tokenizer, folder: Path) -> Tokenizer:
    """For other tools' files only: a checkpoint's own tokenizer must always open."""
    check_fields(tokenizer, _config(tokenizer.files, folder), folder / "tokenizer_config.json")
    return tokenizer


def _config(files: Mapping[str, bytes], folder: Path) -> dict[str, Json]:
    return _parsed(files, folder, "special_tokens_map.json") | _parsed(files, folder, "tokenizer_config.json")


def _parsed(files: Mapping[str, bytes], folder: Path, name: str) -> dict[str, Json]:
    return parse_json(files.get(name, b"{}"), folder / name)


def _read_folder(folder: Path, names: Sequence[str] = FILES) -> dict[str, bytes]:
    return {name: read_bytes(folder / name) for name in names if (folder / name).exists()}


def _read_file(path: Path) -> dict[str, bytes]:
    """A vocabulary under the usual name for its format, with the files that go with it."""
    if path.name in (*_SETTINGS_FILES, "merges.txt"):
        return _read_folder(path.parent)
    data = read_bytes(path)
    files = _read_folder(path.parent, _SETTINGS_FILES) if path.name in VOCABULARY_FILES else {}
    suffix = path.suffix.lower()
    if path.name in MODEL_FILES:
        files[path.name] = data
    elif suffix == ".txt":
        files["vocab.txt"] = data
    elif suffix != ".json":
        files["tokenizer.model"] = data
    elif isinstance(parse_json(data, path).get("model"), dict):
        files["tokenizer.json"] = data
    else:
        merges = "vocab.bpe" if path.name == "encoder.json" else path.stem.replace("vocab", "merges") + ".txt"
        files["vocab.json"] = data
        files["merges.txt"] = read_bytes(path.with_name(merges))
    return files


def _build(files: dict[str, bytes], source: Path, architecture: str | None, chosen: Mapping[str, Json]) -> Tokenizer:
    """The tokenizer of `files`, which were read from the file or folder `source`, with the `chosen` settings."""
    folder = source if source.is_dir() else source.parent
    config = _config(files, folder)
    added_tokens = _parsed(files, folder, "added_tokens.json")
    name = _vocabulary_file(files, config, source)
    has_glm_commands = SOP in added_tokens
    family = chosen.get("family") or _family(name, files[name], config, architecture, has_glm_commands)
    if family not in FAMILIES:
        raise unknown("tokenizer family", family, FAMILIES)
    try:
        settings = Settings(**{**chosen, "family": family, "new_tokens": ()})
        vocabulary = _vocabulary(name, files, config, family)
        listed = {token["content"]: index for index, token in config.get("added_tokens_decoder", {}).items()}
        added = _added_ids(listed, folder / "tokenizer_config.json", vocabulary.size)
        added |= _added_ids(added_tokens, folder / "added_tokens.json", vocabulary.size)
        parts = Parts(vocabulary, config, added, from_tokenizer_json=name == "tokenizer.json")
        specials = follow_config(parts, FAMILIES[family](parts, settings), family)
        if (family == "llama" or _is_llamas(config)) and _leading_space(config):
            specials = dataclasses.replace(specials, corrected=True)
        templates = _templates(files, config, family)
        if family in ("chatglm3", "glm4") or parts.find("<|observation|>") is not None:
            specials = _with_glm_roles(specials, family, "".join(templates.values()))
        if templates:
            chat_format = ChatTemplate(templates, _special_spellings(parts))
            specials = dataclasses.replace(specials, chat=chat_format, chats_by_default=True)
    except JaxmpError:
        raise
    except Exception as error:  # SentencePiece and tokenizers raise RuntimeError and bare Exception
        file = source if source.is_file() else source / name
        raise JaxmpError(
            f"{file} cannot be read as a tokenizer of the {family} family "
            f"({str(error)[:200]}). Check that it is whole, and the model's own."
        ) from error
    return Tokenizer(files, settings, vocabulary, specials).with_tokens(chosen.get("new_tokens", ()))


def _vocabulary_file(files: Mapping[str, bytes], config: Mapping[str, Json], source: Path) -> str:
    # The tokenizer.json of early LLaMA uploads was built from their blank special tokens.
    if spelling_in(config, "bos") == "" and "tokenizer.model" in files:
        return "tokenizer.model"
    for name in VOCABULARY_FILES:
        if name in files:
            return name
    raise JaxmpError(f"{source} holds no vocabulary file. Copy the tokenizer's files again.")


def _added_ids(tokens: Mapping[str, Json], path: Path, size: int) -> dict[str, int]:
    """The checked ids of the `tokens` that the file `path` adds to a vocabulary of `size` entries."""
    for token, index in tokens.items():
        is_whole = str(index).removesuffix(".0").isdecimal()
        if not is_whole or float(index) > size + _MOST_ADDED_TOKENS:
            raise JaxmpError(f"{path} gives {token!r} the id {index!r}. It must be a whole number near {size}.")
    return {token: int(float(index)) for token, index in tokens.items() if token.strip()}


def _family(
    name: str, data: bytes, config: Mapping[str, Json], architecture: str | None, has_glm_commands: bool
) -> str:
    """The family of the vocabulary file that is called `name` and holds `data`."""
    tokenizer_class = str(config.get("tokenizer_class", ""))
    if architecture == "glm" or name == "cog-pretrain.model" or tokenizer_class.startswith("GLM") or has_glm_commands:
        return "glm"
    if name not in MODEL_FILES:
        return "plain"
    if architecture == "chatglm" or name == "ice_text.model":
        return "chatglm"
    if architecture == "glm4" or tokenizer_class.startswith("ChatGLM"):
        if vocabularies.is_tiktoken(data):
            return "glm4"
        if "chatglm3" in str(config.get("name_or_path")).lower() or "<|user|>" in str(config):
            return "chatglm3"
        return "chatglm2"
    if architecture == "t5" or name == "spiece.model":
        return "t5"
    return "llama"


def _vocabulary(name: str, files: dict[str, bytes], config: Mapping[str, Json], family: str) -> vocabularies.Vocabulary:
    data = files[name]
    if name == "tokenizer.json":
        pipeline = vocabularies.tokenizer_json(data, name)
        is_from_sentencepiece = pipeline.find("▁") is not None  # some byte-level ones name LLaMA's class too
        if _is_llamas(config) and is_from_sentencepiece and (scheme := _leading_space(config)):
            vocabularies.set_leading_space(pipeline, scheme)
        return pipeline
    if name == "vocab.txt":
        return vocabularies.word_piece(data, name, config.get("do_lower_case"))
    if name == "vocab.json":
        if "merges.txt" not in files:
            raise ValueError("merges.txt is missing beside it")
        return vocabularies.byte_pairs(data, files["merges.txt"], bool(config.get("add_prefix_space")))
    if not data:
        raise ValueError("it is empty")
    if vocabularies.is_tiktoken(data):
        return vocabularies.Tiktoken(data, name)
    if family == "chatglm":
        # The first release's config lacks this key.
        offset = int(config.get("num_image_tokens", _IMAGE_TOKENS if config else 0))
        return vocabularies.IceText(data, offset, blanks=True)
    if family == "glm130b":
        return vocabularies.IceText(data, _IMAGE_TOKENS, blanks=False)
    if family == "llama" and _leading_space(config) in ("first", "never"):
        return vocabularies.SpacedOnce(data, prefix_space=_leading_space(config) == "first")
    return vocabularies.SentencePiece(data)


def _is_llamas(config: Mapping[str, Json]) -> bool:
    return str(config.get("tokenizer_class")).startswith("LlamaTokenizer")


def _leading_space(config: Mapping[str, Json]) -> str | None:
    """Which pieces of a text, between special tokens, get a leading space. None if the config does not say."""
    if config.get("add_prefix_space") is False:
        return "never"
    if config.get("legacy") is None:
        return None
    return "always" if config["legacy"] else "first"


def _templates(files: dict[str, bytes], config: Mapping[str, Json], family: str) -> dict[str, str]:
    """The chat templates, by name. Those in files of their own replace the config's."""
    if in_files := {name: decode_text(files[file], file) for name, file in _TEMPLATE_FILES.items() if file in files}:
        return in_files
    template = config.get("chat_template")
    # ChatGLM3's own template spells tokens that its tokenizer cannot read back.
    if not template or family in ("chatglm2", "chatglm3"):
        return {}
    if isinstance(template, list):
        return {entry["name"]: entry["template"] for entry in template}
    return template if isinstance(template, dict) else {"default": template}


def _with_glm_roles(specials: Specials, family: str, template: str) -> Specials:
    if "tool_calls" in template:  # GLM's later templates take OpenAI's form
        return specials
    tools_in_system = not template or "['tools']" in template
    rewrite = partial(with_glm_tool_use, is_third=family == "chatglm3", tools_in_system=tools_in_system)
    return dataclasses.replace(specials, rewrite_chat=rewrite)


def _special_spellings(parts: Parts) -> dict[str, str]:
    """The special tokens that a template can name, such as `bos_token`."""
    roles = [key.removesuffix("_token") for key in parts.config if key.endswith("_token")]
    spellings = {role: spelling for role in roles if (spelling := parts.spelling(role))}
    for role in ("bos", "eos", "pad", "unk"):
        spellings.setdefault(role, "")
    return {f"{role}_token": spelling for role, spelling in spellings.items()}
