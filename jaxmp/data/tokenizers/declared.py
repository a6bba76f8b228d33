"""What a tokenizer's config declares beyond its vocabulary file. Where the two differ, the config wins."""

import dataclasses
from collections.abc import Mapping

import tokenizers
from tokenizers import models, normalizers, pre_tokenizers

from jaxmp.data.tokenizers.base import Specials
from jaxmp.data.tokenizers.families import Parts
from jaxmp.data.tokenizers.vocabularies import Pipeline, Tiktoken
from jaxmp.types import Json

FOLLOW_TRANSFORMERS = ("plain", "llama", "t5")  # the other families follow their original code

_TOKEN_LISTS = ("additional_special_tokens", "extra_special_tokens", "model_specific_special_tokens")
_TOKEN_FLAGS = ("lstrip", "rstrip", "single_word")
# The config's names for the settings of BERT's normaliser.
_BERT_SETTINGS = {
    "do_lower_case": "lowercase",
    "strip_accents": "strip_accents",
    "tokenize_chinese_chars": "handle_chinese_chars",
}


def special_spellings(config: Mapping[str, Json]) -> list[str]:
    """The tokens that `config` names for a role, or lists as special."""
    tokens = [value for key, value in config.items() if key.endswith("_token")]
    for key in _TOKEN_LISTS:
        listed = config.get(key) or []
        tokens += listed.values() if isinstance(listed, dict) else listed
    texts = [token.get("content") if isinstance(token, dict) else token for token in tokens]
    return list(dict.fromkeys(text for text in texts if isinstance(text, str) and text.strip()))


def follow_config(parts: Parts, specials: Specials, family: str) -> Specials:
    """Adjust the vocabulary in place, and return the adjusted `specials`."""
    vocabulary = parts.vocabulary
    has_changed = False
    if isinstance(vocabulary, Pipeline) and not isinstance(vocabulary, Tiktoken):
        has_changed |= _set_normalisation(vocabulary.model, parts.config)
        has_changed |= _set_prefix_space(vocabulary.model, parts.config)
    if family in FOLLOW_TRANSFORMERS:
        adjusted = _with_flags(_with_named_tokens(parts, specials), parts.config)
        has_changed |= adjusted != specials
        specials = dataclasses.replace(adjusted, tidy=_is_tidied(parts, family))
        if parts.from_tokenizer_json and isinstance(vocabulary, Pipeline):
            has_changed |= _declare_tokens(vocabulary.model, parts.config)
    return dataclasses.replace(specials, corrected=specials.corrected or has_changed)


def _set_normalisation(model: tokenizers.Tokenizer, config: Mapping[str, Json]) -> bool:
    """Like the other setters here, it returns whether anything changed."""
    normalizer = model.normalizer
    if not isinstance(normalizer, normalizers.BertNormalizer):
        return False
    wanted = {name: bool(config[key]) for key, name in _BERT_SETTINGS.items() if config.get(key) is not None}
    changes = {name: value for name, value in wanted.items() if getattr(normalizer, name) != value}
    for name, value in changes.items():
        setattr(normalizer, name, value)
    return bool(changes)


def _set_prefix_space(model: tokenizers.Tokenizer, config: Mapping[str, Json]) -> bool:
    splitter = model.pre_tokenizer
    wanted = config.get("add_prefix_space")
    has_the_setting = str(config.get("tokenizer_class")).startswith(("GPT2", "Roberta"))
    if not has_the_setting or not isinstance(splitter, pre_tokenizers.ByteLevel):
        return False
    if wanted is None or bool(wanted) == splitter.add_prefix_space:
        return False
    splitter.add_prefix_space = bool(wanted)
    return True


def _declare_tokens(model: tokenizers.Tokenizer, config: Mapping[str, Json]) -> bool:
    """For the tokens that a tokenizer.json holds, and so finds in a text by itself."""
    own = {token.content: token for token in model.get_added_tokens_decoder().values()}
    changes = [
        tokenizers.AddedToken(text, special=True)
        for text in special_spellings(config)
        if text not in own and model.token_to_id(text) is not None
    ]
    for declared in _declared_tokens(config):
        token = own.get(declared["content"])
        flags = {flag: bool(declared.get(flag)) for flag in _TOKEN_FLAGS}
        if token is not None and any(getattr(token, flag) != value for flag, value in flags.items()):
            changes.append(
                tokenizers.AddedToken(token.content, **flags, special=token.special, normalized=token.normalized)
            )
    model.add_tokens(changes)
    return bool(changes)


def _declared_tokens(config: Mapping[str, Json]) -> list[dict[str, Json]]:
    """Without T5's sentinels: old configs give them flags, which transformers ignores."""
    tokens = config.get("added_tokens_decoder", {}).values()
    return [token for token in tokens if not token["content"].startswith("<extra_id_")]


def _with_named_tokens(parts: Parts, specials: Specials) -> Specials:
    """A word of the vocabulary that the config calls special is never split or merged."""
    if parts.from_tokenizer_json:
        return specials
    named = parts.present(*special_spellings(parts.config))
    control = specials.control | set(named.values())
    return dataclasses.replace(specials, spelled={**named, **specials.spelled}, control=control)


def _with_flags(specials: Specials, config: Mapping[str, Json]) -> Specials:
    declared = _declared_tokens(config)

    def flagged(flag: str) -> frozenset[str]:
        return frozenset(token["content"] for token in declared if token.get(flag)) & frozenset(specials.spelled)

    return dataclasses.replace(
        specials,
        tight=(specials.tight - {token["content"] for token in declared}) | flagged("lstrip"),
        tight_after=flagged("rstrip"),
        whole_words=flagged("single_word"),
    )


def _is_tidied(parts: Parts, family: str) -> bool:
    """transformers ignores the setting for BPE, whose spaces are the text's own."""
    if not parts.config.get("clean_up_tokenization_spaces"):
        return False
    if family == "plain" and isinstance(parts.vocabulary, Pipeline):
        return not isinstance(parts.vocabulary.model.model, models.BPE)
    return family == "t5"
