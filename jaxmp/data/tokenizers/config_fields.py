"""Each field of `tokenizer_config.json` is used, harmless or refused."""

from collections.abc import Mapping
from pathlib import Path

from jaxmp.data.tokenizers.base import Tokenizer
from jaxmp.data.tokenizers.declared import FOLLOW_TRANSFORMERS, special_spellings
from jaxmp.errors import JaxmpError, some, warn
from jaxmp.types import Json

# Every field that ends in "_token" is used too.
USED = (
    *("tokenizer_class", "name_or_path", "chat_template", "added_tokens_decoder", "extra_ids", "num_image_tokens"),
    *("additional_special_tokens", "extra_special_tokens", "model_specific_special_tokens"),
    *("legacy", "add_prefix_space", "do_lower_case", "strip_accents", "tokenize_chinese_chars"),
    "clean_up_tokenization_spaces",
)
HARMLESS = (
    # Tasks pad and truncate by their own options.
    *("model_max_length", "max_len", "max_length", "padding_side", "truncation_side", "truncation_strategy"),
    *("stride", "pad_to_multiple_of", "pad_token_type_id", "model_input_names", "trim_offsets"),
    # These say where the files came from, or which class reads them.
    *("auto_map", "backend", "processor_class", "is_local", "local_files_only", "from_slow", "use_fast"),
    *("tokenizer_file", "vocab_file", "merges_file", "special_tokens_map_file", "full_tokenizer_file"),
    *("trust_remote_code", "init_inputs", "vocab_size", "verbose", "fast"),
    # transformers 5 ignores these too.
    *("do_basic_tokenize", "never_split", "errors", "use_default_system_prompt", "spaces_between_special_tokens"),
    # These concern the parsing of answers, or a feature that another field turns on.
    *("response_schema", "response_template", "chat_control_tokens"),
)
REFUSED = (
    *("split_special_tokens", "sanitize_control_tokens", "fix_mistral_regex", "sp_model_kwargs", "remove_space"),
    "clean_up_tokenization_spaces_for_bpe_even_though_it_will_corrupt_output",
)
_HARMLESS_IF_OFF = ("encode_special_tokens", "suffix_first")  # ChatGLM3's and Code Llama's


def check_fields(tokenizer: Tokenizer, config: Mapping[str, Json], path: Path) -> None:
    """Raise or warn where `tokenizer` does not follow `config`, which was read from `path`."""
    family = tokenizer.settings.family
    refused = (*REFUSED, "do_lower_case") if family == "chatglm" else REFUSED
    for key in refused:
        if _is_on(key, config.get(key)):
            raise JaxmpError(
                f"{path} sets {key}, which is not supported. If the model does not depend on it, remove it from "
                "a copy of the tokenizer's files, and give that with --tokenizer (in Python, tokenizer=)."
            )

    known = {*USED, *HARMLESS, *REFUSED, *(key for key in _HARMLESS_IF_OFF if not config.get(key))}
    unknown = [key for key in config if config[key] is not None and key not in known and not key.endswith("_token")]
    if unknown:
        warn(
            f"{path} has {some(unknown, 8)}, which jaxmp does not know and ignores. "
            "If that changes the tokenizer, the ids differ from transformers'."
        )

    lacking = [token for token in special_spellings(config) if tokenizer.token_to_id(token) is None]
    if lacking and family in FOLLOW_TRANSFORMERS:
        warn(
            f"{path} names {some(lacking)} as special, but no file gives an id, so jaxmp reads that as ordinary text. "
            "To append new ids, as transformers does, use tokenizer.with_tokens and jaxmp.resize_embeddings."
        )


def _is_on(key: str, value: Json) -> bool:
    if key == "sp_model_kwargs" and isinstance(value, dict):  # its other entries only tune the sampling
        return any(value.get(name) for name in ("enable_sampling", "add_bos", "add_eos", "reverse"))
    return bool(value)
