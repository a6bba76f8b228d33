"""A tokenizer's files as other frameworks expect them."""

import tokenizers

from jaxmp.data.files import json_bytes, parse_json
from jaxmp.data.tokenizers.base import Tokenizer
from jaxmp.data.tokenizers.vocabularies import Tiktoken
from jaxmp.types import Json

# Meta's files hold no chat template. These spell out `chat.llama2` and `chat.llama3`.
_LLAMA2_TEMPLATE = (
    "{% set system = messages[0].role == 'system' %}{% for m in messages[system | int:] %}"
    "{% if m.role == 'user' %}{{ bos_token + '[INST] ' + (('<<SYS>>\n' + messages[0].content + '\n<</SYS>>\n\n' "
    "if system and loop.first else '') + m.content) | trim + ' [/INST]' }}"
    "{% else %}{{ ' ' + m.content | trim + ' ' + eos_token }}{% endif %}{% endfor %}"
)
_LLAMA3_TEMPLATE = (
    "{{ bos_token }}{% for m in messages %}"
    "{{ '<|start_header_id|>' + m.role + '<|end_header_id|>\n\n' + m.content + '<|eot_id|>' }}{% endfor %}"
    "{% if add_generation_prompt %}{{ '<|start_header_id|>assistant<|end_header_id|>\n\n' }}{% endif %}"
)
_LLAMA2_CONFIG: dict[str, Json] = {
    "tokenizer_class": "LlamaTokenizer",
    "add_bos_token": True,
    "legacy": True,
    "bos_token": "<s>",
    "eos_token": "</s>",
    "unk_token": "<unk>",
    "chat_template": _LLAMA2_TEMPLATE,
}


def export_files(tokenizer: Tokenizer, *, for_hub: bool) -> dict[str, bytes]:
    """The tokenizer's files, completed with its added tokens and, for the Hub, with what transformers needs."""
    files = dict(tokenizer.files)
    family = tokenizer.settings.family
    vocabulary = tokenizer.vocabulary
    new_tokens = {token: tokenizer.named[token] for token in tokenizer.settings.new_tokens}

    added = parse_json(files.get("added_tokens.json", b"{}"), "added_tokens.json")
    if family == "glm":
        added |= {token: index for token, index in tokenizer.named.items() if index >= vocabulary.size}
    added |= new_tokens
    if added:
        files["added_tokens.json"] = json_bytes(added)

    config = parse_json(files.get("tokenizer_config.json", b"{}"), "tokenizer_config.json")
    if new_tokens and "added_tokens_decoder" in config:
        config["added_tokens_decoder"] |= {str(index): {"content": token} for token, index in new_tokens.items()}
    if family == "chatglm3":
        config.setdefault("additional_special_tokens", ["<|user|>", "<|observation|>"])

    if for_hub and family in ("llama", "glm4") and isinstance(vocabulary, Tiktoken):
        files = {name: data for name, data in files.items() if name.endswith(".jinja")}
        files["tokenizer.json"] = _as_tokenizer_json(tokenizer, vocabulary)
        template = config.get("chat_template", _LLAMA3_TEMPLATE if family == "llama" else None)
        config = {"tokenizer_class": "PreTrainedTokenizerFast", "chat_template": template, **_role_tokens(tokenizer)}
    elif for_hub and family == "llama" and not config:
        config = _LLAMA2_CONFIG
    if config:
        files["tokenizer_config.json"] = json_bytes(config)
    return files


def _role_tokens(tokenizer: Tokenizer) -> dict[str, str | None]:
    roles = tokenizer.specials.roles
    return {f"{role}_token": tokenizer.id_to_token(index) for role, index in roles.items() if index}


def _as_tokenizer_json(tokenizer: Tokenizer, vocabulary: Tiktoken) -> bytes:
    special_ids = range(vocabulary.size, len(tokenizer))
    spellings = {index: tokenizer.id_to_token(index) or f"<|unused_{index}|>" for index in special_ids}
    model = tokenizers.Tokenizer.from_str(vocabulary.model.to_str())
    model.add_special_tokens(list(spellings.values()))

    prefix = [(spellings[index], index) for index in tokenizer.specials.prefix]
    one_text = [*(token for token, _ in prefix), "$A"]
    two_texts = [*one_text, "$B:1"]
    model.post_processor = tokenizers.processors.TemplateProcessing(one_text, two_texts, prefix)
    return model.to_str().encode()
