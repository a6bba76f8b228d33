"""The options of `generate`, whose docstring describes them."""

from collections.abc import Sequence
from dataclasses import dataclass

from jaxmp.options.flag import Section

DECODING = Section("Decoding, as in transformers")

BEAM_RULES = ("glm", "transformers")


@dataclass(frozen=True, kw_only=True)
class DecodingOptions:
    max_new_tokens: int = 32  # `jaxmp generate` declares this flag itself, with a higher default
    min_new_tokens: int = DECODING.flag(0)
    num_beams: int = DECODING.flag(1)
    num_return_sequences: int = 1
    beam_rules: str | None = DECODING.flag(None, choices=BEAM_RULES, shown_default="by model")
    length_penalty: float | None = DECODING.flag(None)
    no_repeat_ngram_size: int = DECODING.flag(0)
    repetition_penalty: float = DECODING.flag(1.0)
    eos_token_id: int | Sequence[int] | None = None
    do_sample: bool = DECODING.flag(False, "Sample. --temperature, --top-k, --top-p and --min-p imply it.")
    temperature: float = DECODING.flag(1.0)
    top_k: int | None = DECODING.flag(None, "0 turns it off.", shown_default="50")
    top_p: float = DECODING.flag(1.0)
    min_p: float = DECODING.flag(0.0, "Leave out tokens that are less likely than this share of the likeliest.")
    stop_strings: str | Sequence[str] | None = None  # the commands declare this flag themselves, as --stop
    seed: int = DECODING.flag(0)
