"""The special tokens of each model family, most of which its vocabulary file does not hold."""

import dataclasses
import itertools
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass

from jaxmp.data.tokenizers import chat
from jaxmp.data.tokenizers.base import Settings, Specials
from jaxmp.data.tokenizers.vocabularies import Pipeline, SentencePiece, Tiktoken, Vocabulary
from jaxmp.types import Json

SOP = "<|startofpiece|>"
EOP = "<|endofpiece|>"
END = "<|endoftext|>"
_MASKS = {"mask": "[MASK]", "smask": "[sMASK]", "gmask": "[gMASK]"}
_CHAT_ROLES = ("<|system|>", "<|user|>", "<|assistant|>", "<|observation|>")
_ROLES_THAT_END_AN_ANSWER = ("<|user|>", "<|observation|>")
_MOST_SENTINELS = 10_000

# Llama 3 has 256 special tokens after its vocabulary. These have a use, and the others are numbered.
_LLAMA3_SPECIAL_COUNT = 256
_LLAMA3_NAMES = {
    0: "begin_of_text",
    1: "end_of_text",
    4: "finetune_right_pad_id",
    6: "start_header_id",
    7: "end_header_id",
    8: "eom_id",
    9: "eot_id",
    10: "python_tag",
}


def spelling_in(config: Mapping[str, Json], role: str) -> str | None:
    """The text of the token that a tokenizer's config gives for a role such as "bos"."""
    token = config.get(f"{role}_token")
    if isinstance(token, dict):
        token = token.get("content")
    return token if isinstance(token, str) else None


@dataclass(frozen=True)
class Parts:
    """What a tokenizer's files hold."""

    vocabulary: Vocabulary
    config: Mapping[str, Json]  # special_tokens_map.json, updated by tokenizer_config.json
    added: Mapping[str, int]
    from_tokenizer_json: bool  # that format describes its own special tokens

    def find(self, token: str | None) -> int | None:
        if not token:
            return None
        if token in self.added:
            return self.added[token]
        return self.vocabulary.find(token)

    def need(self, token: str) -> int:
        index = self.find(token)
        if index is None:
            raise ValueError(f"it has no token {token}")
        return index

    def spelling(self, role: str) -> str | None:
        """The config's token for `role`. A blank one, as early LLaMA uploads have, counts as none."""
        token = spelling_in(self.config, role) or ""
        return token.strip() or None

    def role(self, role: str, *usual: str) -> int | None:
        """The id of the config's token for `role`, or else of the first `usual` spelling that exists."""
        for token in (self.spelling(role), *usual):
            if (index := self.find(token)) is not None:
                return index
        return None

    def need_role(self, role: str, usual: str) -> int:
        index = self.role(role, usual)
        return self.need(usual) if index is None else index

    def present(self, *tokens: str) -> dict[str, int]:
        """The ids of those `tokens` that exist."""
        return {token: index for token in tokens if (index := self.find(token)) is not None}


def _numbered(tokens: Iterable[str], first: int) -> dict[str, int]:
    return {token: index for index, token in enumerate(tokens, first)}


def _role_ids(tokens: Mapping[str, int], **spellings: str) -> dict[str, int | None]:
    return {role: tokens.get(token) for role, token in spellings.items()}


def plain(parts: Parts, settings: Settings) -> Specials:
    """A tokenizer that its files describe: any tokenizer.json, and BERT's, GPT-2's and RoBERTa's older files."""
    eos = parts.role("eos", "</s>", END)
    roles = {"pad": parts.role("pad", "<pad>", "[PAD]"), "bos": parts.role("bos", "<s>"), "eos": eos}
    specials = Specials(stop=[] if eos is None else [eos], roles=roles)

    vocabulary = parts.vocabulary
    if parts.from_tokenizer_json and isinstance(vocabulary, Pipeline):
        prefix, suffix = vocabulary.frame()
        added_later = {token: index for token, index in parts.added.items() if vocabulary.find(token) is None}
        control = frozenset({*vocabulary.special_ids(), *added_later.values()})
        return dataclasses.replace(specials, spelled=added_later, control=control, prefix=prefix, suffix=suffix)

    usual = parts.present("<s>", "</s>", "<unk>", "<pad>", "<mask>", END, "[CLS]", "[SEP]", "[PAD]", "[MASK]", "[UNK]")
    spelled = {**usual, **parts.added}
    specials = dataclasses.replace(
        specials, spelled=spelled, control=frozenset(spelled.values()), tight=frozenset({"<mask>"})
    )
    for first, last in (("[CLS]", "[SEP]"), ("<s>", "</s>")):
        if first in usual and last in usual:
            return dataclasses.replace(specials, prefix=[usual[first]], suffix=[usual[last]])
    bos = parts.role("bos", END)
    if parts.config.get("add_bos_token") and bos is not None:
        specials = dataclasses.replace(specials, prefix=[bos], corrected=True)
    if parts.config.get("add_eos_token") and eos is not None:
        specials = dataclasses.replace(specials, suffix=[eos], corrected=True)
    return specials


def llama(parts: Parts, settings: Settings) -> Specials:
    """Meta's own tokenizer reads special spellings as ordinary text; the Hub's, with a config, does not."""
    pad: int | None
    if isinstance(parts.vocabulary, Tiktoken):
        tokens = _numbered(_llama3_tokens(), parts.vocabulary.size)
        bos = tokens["<|begin_of_text|>"]
        stop = [tokens["<|end_of_text|>"], tokens["<|eom_id|>"], tokens["<|eot_id|>"]]
        pad = tokens["<|finetune_right_pad_id|>"]
        chat_format = chat.llama3
    else:
        tokens = parts.present("<unk>", "<s>", "</s>")
        # Yi's are spelt otherwise, and a chat model may end its turns with an added token.
        bos = parts.need_role("bos", "<s>")
        stop = list(dict.fromkeys([parts.need_role("eos", "</s>"), *parts.present("</s>").values()]))
        tokens |= parts.present(*filter(None, map(parts.spelling, ("bos", "eos", "unk"))))
        pad = parts.role("pad", "[PAD]", "<pad>")
        chat_format = chat.llama2
    eos = stop[0]
    return Specials(
        spelled={**tokens, **parts.added} if parts.config else dict(parts.added),
        reserved=tokens,
        control=frozenset({*tokens.values(), *parts.added.values()}),
        prefix=[bos] if parts.config.get("add_bos_token", True) else [],
        suffix=[eos] if parts.config.get("add_eos_token") else [],
        stop=stop,
        roles={"bos": bos, "eos": eos, "pad": pad},
        chat=chat_format,
    )


def _llama3_tokens() -> list[str]:
    unused = (f"reserved_special_token_{number}" for number in itertools.count())
    names = [_LLAMA3_NAMES.get(index) or next(unused) for index in range(_LLAMA3_SPECIAL_COUNT)]
    return [f"<|{name}|>" for name in names]


def t5(parts: Parts, settings: Settings) -> Specials:
    """The sentinel tokens count down from the highest id. mT5's model file holds its own."""
    count = 0 if parts.find("▁<extra_id_0>") else int(parts.config.get("extra_ids", 100))
    count = min(count, _MOST_SENTINELS)
    highest = parts.vocabulary.size + count - 1
    sentinels = {f"<extra_id_{index}>": highest - index for index in range(count)}
    spelled = {**parts.present("<pad>", "</s>", "<unk>"), **sentinels, **parts.added}
    eos = parts.need("</s>")
    roles = {"eos": eos, "pad": parts.find("<pad>")}
    return Specials(spelled=spelled, control=frozenset(spelled.values()), suffix=[eos], stop=[eos], roles=roles)


def glm(parts: Parts, settings: Settings) -> Specials:
    """GLM's command tokens, over Chinese SentencePiece, GPT-2's or RoBERTa's BPE, or WordPiece."""
    tokens, task_masks = _glm_commands(parts, settings)
    # A list of added tokens that has the commands is complete: it also tells whether the task masks exist.
    if SOP not in parts.added:
        tokens |= task_masks
    tokens |= parts.added
    end = tokens[END] if END in tokens else tokens["[PAD]"]
    specials = Specials(
        spelled=tokens,
        control=frozenset(tokens.values()),
        tight=frozenset(_MASKS.values()),
        stop=[tokens[EOP]],
        roles={**_role_ids(tokens, **_MASKS, cls="[CLS]", sop=SOP), "pad": end, "eos": end},
    )
    from_hub = str(parts.config.get("tokenizer_class")).startswith("GLM")
    if not from_hub:
        return specials
    # In the Hub's copy of glm-10b-chinese, [gMASK]'s row duplicates the stop token's and would take half its odds.
    gmask = tokens.get("[gMASK]", tokens[EOP])
    banned = [] if gmask == tokens[EOP] else [gmask]
    return dataclasses.replace(specials, prefix=[tokens["[CLS]"]], suffix=[end], banned=banned)


def _glm_commands(parts: Parts, settings: Settings) -> tuple[dict[str, int], dict[str, int]]:
    """The ids of the command tokens, and those of the task masks [sMASK] and [gMASK] if the model has them."""
    vocabulary = parts.vocabulary
    size = vocabulary.size
    has_task_masks = settings.task_mask is not False
    is_bert = vocabulary.find("[CLS]") is not None
    is_roberta = vocabulary.find("<mask>") is not None
    if isinstance(vocabulary, SentencePiece):
        commands = _numbered([END, "[SEP]", "[CLS]", "[MASK]", "[UNK]"], size) | _numbered([SOP, EOP], size + 6)
        # Without the fix, [gMASK] and the end of a blank are one id, as glm-10b-chinese was trained.
        task_masks = {"[sMASK]": size + 8, "[gMASK]": size + (9 if settings.fix_command_token else 7)}
    elif is_bert or is_roberta:
        if is_bert:
            in_vocabulary = {name: name for name in ("[PAD]", "[CLS]", "[SEP]", "[MASK]", "[UNK]")}
        else:
            in_vocabulary = {END: "</s>", "[CLS]": "<s>", "[SEP]": "</s>", "[MASK]": "<mask>", "[UNK]": "<unk>"}
        commands = {name: parts.need(token) for name, token in in_vocabulary.items()} | _numbered([SOP, EOP], size)
        task_masks = _numbered(["[gMASK]", "[sMASK]"], size + 2)
        has_task_masks = bool(settings.task_mask)
    else:  # GPT-2's
        commands = {END: parts.need(END)} | _numbered([SOP, EOP, "[CLS]", "[MASK]", "[SEP]", "[UNK]"], size)
        task_masks = _numbered(["[gMASK]", "[sMASK]"], size + 6)
    return commands, task_masks if has_task_masks else {}


def chatglm(parts: Parts, settings: Settings) -> Specials:
    tokens = {token: parts.need(token) for token in ("[MASK]", "[gMASK]", "<sop>", "<eop>")}
    tokens |= parts.present("[sMASK]", "<pad>", "</s>")
    return Specials(
        spelled=tokens,
        control=frozenset(tokens.values()),
        suffix=[tokens["[gMASK]"], tokens["<sop>"]],
        stop=[tokens["<eop>"]],
        roles=_role_ids(tokens, **_MASKS, sop="<sop>", pad="<pad>"),
        chat=chat.chatglm,
        chats_by_default=True,
    )


def glm130b(parts: Parts, settings: Settings) -> Specials:
    """The command tokens follow the text pieces, where ChatGLM-6B's copy of the file stores its own."""
    first = parts.find("[MASK]") or parts.vocabulary.size
    tokens = _numbered(["[MASK]", "[gMASK]", "[sMASK]", "<eod>", "<sop>", "<eop>"], first)
    eos = parts.need("</s>")
    return Specials(
        spelled=tokens,
        control=frozenset({*tokens.values(), eos}),
        tight=frozenset(_MASKS.values()),
        stop=[tokens["<eop>"], eos],
        roles={**_role_ids(tokens, **_MASKS, sop="<sop>"), "eos": eos},
    )


def chatglm2(parts: Parts, settings: Settings) -> Specials:
    tokens = _numbered(["[MASK]", "[gMASK]", "[sMASK]", "sop", "eop"], parts.vocabulary.size)
    eos = parts.need("</s>")
    return Specials(
        reserved=tokens,
        control=frozenset(tokens.values()),
        prefix=[tokens["[gMASK]"], tokens["sop"]],
        stop=[eos],
        roles={"eos": eos, "pad": parts.find("<unk>")},
        chat=chat.chatglm2,
        chats_by_default=True,
    )


def chatglm3(parts: Parts, settings: Settings) -> Specials:
    """ChatGLM2's tokens, followed by one for each role of a chat."""
    second = chatglm2(parts, settings)
    tokens = {**second.reserved, **_numbered(_CHAT_ROLES, parts.vocabulary.size + len(second.reserved))}
    return dataclasses.replace(
        second,
        reserved=tokens,
        control=frozenset(tokens.values()),
        stop=[*second.stop, *(tokens[role] for role in _ROLES_THAT_END_AN_ANSWER)],
        chat=chat.role_tokens,
    )


def glm4(parts: Parts, settings: Settings) -> Specials:
    tokens = _numbered([END, "[MASK]", "[gMASK]", "[sMASK]", "<sop>", "<eop>", *_CHAT_ROLES], parts.vocabulary.size)
    tokens |= parts.added
    return Specials(
        spelled=tokens,
        control=frozenset(tokens.values()),
        prefix=[tokens["[gMASK]"], tokens["<sop>"]],
        stop=[tokens[name] for name in (END, *_ROLES_THAT_END_AN_ANSWER)],
        roles={"eos": tokens[END], "pad": tokens[END]},
        chat=chat.role_tokens,
    )


FAMILIES: Mapping[str, Callable[[Parts, Settings], Specials]] = {
    "plain": plain,
    "llama": llama,
    "t5": t5,
    "glm": glm,
    "chatglm": chatglm,
    "glm130b": glm130b,
    "chatglm2": chatglm2,
    "chatglm3": chatglm3,
    "glm4": glm4,
}
