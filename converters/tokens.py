"""What a config and a tokenizer tell each other."""

from collections.abc import Container, Mapping
from typing import TypedDict

from jaxmp.data.tokenizers.base import Tokenizer
from jaxmp.data.tokenizers.reading import as_tokenizer
from jaxmp.errors import warn
from jaxmp.models.blanks import BlankConfig
from jaxmp.models.chatglm import ChatGLMConfig
from jaxmp.models.config import Config


class TokenizerSettings(TypedDict, total=False):
    """Keywords of `as_tokenizer`. Where one is None, the tokenizer's own setting stands."""

    family: str | None
    task_mask: bool | None
    fix_command_token: bool | None


def with_tokenizer(
    config: Config, given: Mapping[str, object], source: object, family: str | None
) -> tuple[Config, Tokenizer | None]:
    """The tokenizer that `source` names, and `config` with its token ids, except for those that are `given`."""
    tokenizer = as_tokenizer(source, config.architecture, **tokenizer_settings(config, given, family))
    if tokenizer is None:
        return config, None
    return config.replace(**{**token_fields(tokenizer, config), **given}), tokenizer


def tokenizer_settings(config: Config, given: Container[str], family: str | None) -> TokenizerSettings:
    """What the config says of its tokenizer. `given` holds the names of the fields that the user has set."""
    if isinstance(config, ChatGLMConfig):
        if not family and not config.positions_2d:
            family = "glm130b"
        return {"family": family or None}
    fixed = getattr(config, "fix_command_token", None)
    if not fixed and "fix_command_token" not in given:
        fixed = None  # False is also the field's default
    settings = TokenizerSettings(task_mask=getattr(config, "task_mask", None), fix_command_token=fixed)
    if family:
        settings["family"] = family
    return settings


def token_fields(tokenizer: Tokenizer, config: Config) -> dict[str, object]:
    """The config's token ids according to the tokenizer, where it knows better and the table has the row."""
    specials, rows = tokenizer.specials, config.vocab_size
    roles = {role: index for role, index in specials.roles.items() if index is not None and index < rows}
    stop = tuple(index for index in specials.stop if index < rows)
    fields: dict[str, object] = {}
    if isinstance(config, BlankConfig) and "sop" in roles:
        fields = {
            "sop_token_id": roles["sop"],
            "mask_token_ids": tuple(roles[role] for role in ("mask", "smask") if role in roles),
            "gmask_token_id": roles.get("gmask"),
            "eos_token_id": stop,
            "pad_token_id": roles.get("pad"),
        }
    elif not config.eos_token_id or tokenizer.settings.family in ("chatglm3", "glm4"):
        # These chat models also stop at the next role, which their configs leave out.
        fields["eos_token_id"] = tuple(dict.fromkeys((*config.eos_token_id, *stop)))
    for role in ("pad", "bos"):
        name = f"{role}_token_id"
        if role in roles and hasattr(config, name) and getattr(config, name) is None:
            fields.setdefault(name, roles[role])
    return fields


def check_tokenizer_fits(tokenizer: Tokenizer, config: Config) -> None:
    """A warning, since resizing the table needs the model loaded."""
    size, rows = len(tokenizer), config.vocab_size
    if size <= rows:
        return
    first = next(index for index in range(rows, size) if tokenizer.id_to_token(index) is not None)
    later = " and later tokens" if first < size - 1 else ""
    warn(
        f"The tokenizer has {size} ids, but the embedding table has {rows} rows, so "
        f"{tokenizer.id_to_token(first)!r} (id {first}){later} cannot be used. Call "
        f"jaxmp.resize_embeddings(model, {size}), or pad with an existing id and an attention_mask, "
        "or load the tokenizer that belongs to this model."
    )
