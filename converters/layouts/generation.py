"""`generation_config.json`. Its stop tokens always apply, and its options only where a command follows it."""

import shlex
from collections.abc import Container, Mapping
from pathlib import Path

from jaxmp.converters.layouts.settings import Settings
from jaxmp.errors import some
from jaxmp.types import Json

GENERATION = "generation_config.json"

USED = ("eos_token_id",)
HARMLESS = (
    # config.json and the tokenizer give these, and the caller the length and number of the answers.
    *("bos_token_id", "pad_token_id", "decoder_start_token_id", "max_length", "max_new_tokens", "max_time"),
    "num_return_sequences",
    # These describe the file, or what transformers returns.
    *("_from_model_config", "transformers_version", "return_dict_in_generate", "output_attentions"),
    *("output_hidden_states", "output_scores", "output_logits"),
    # These change only how fast PyTorch runs.
    *("use_cache", "cache_implementation", "cache_config", "max_cache_len", "compile_config", "disable_compile"),
    *("continuous_batching_config", "low_memory", "prefill_chunk_size", "use_mtp", "speculation_type"),
    *("is_assistant", "num_assistant_tokens", "num_assistant_tokens_schedule", "assistant_confidence_threshold"),
    *("prompt_lookup_num_tokens", "max_matching_ngram_size", "assistant_early_exit", "assistant_lookbehind"),
    *("target_lookbehind", "assistant_ensemble_weight"),
)
# The remaining fields change the text. Each is listed with the value that has no effect.
OPTIONS: Mapping[str, Json] = {
    **{"do_sample": False, "temperature": 1, "top_k": 50, "top_p": 1, "num_beams": 1, "length_penalty": 1},
    **{"repetition_penalty": 1, "no_repeat_ngram_size": 0, "min_new_tokens": 0, "min_p": 0, "stop_strings": []},
}
UNSUPPORTED: Mapping[str, Json] = {
    **{"min_length": 0, "early_stopping": False, "top_h": None, "typical_p": 1},
    **{"epsilon_cutoff": 0, "eta_cutoff": 0, "encoder_repetition_penalty": 1, "encoder_no_repeat_ngram_size": 0},
    **{"bad_words_ids": [], "suppress_tokens": [], "begin_suppress_tokens": [], "sequence_bias": None},
    **{"forced_bos_token_id": None, "forced_eos_token_id": None, "force_words_ids": [], "constraints": []},
    **{"renormalize_logits": False, "remove_invalid_values": False, "exponential_decay_length_penalty": None},
    **{"token_healing": False, "guidance_scale": 1, "watermarking_config": None, "penalty_alpha": 0},
    **{"dola_layers": None, "diversity_penalty": 0, "num_beam_groups": 1},
}
_NEED_SAMPLING = ("temperature", "top_k", "top_p", "min_p")


def read_generation(folder: Path) -> dict[str, Json]:
    if not (folder / GENERATION).exists():
        return {}
    settings = Settings.read(folder / GENERATION)
    settings.warn_of_unknown({*USED, *HARMLESS, *OPTIONS, *UNSUPPORTED})
    return settings.values


def followed_options(generation: Mapping[str, Json], given: Mapping[str, object]) -> dict[str, Json]:
    """The options of `generate` that `generation` sets. As in transformers, some count only when sampling."""
    samples = given.get("do_sample", generation.get("do_sample"))
    names = [name for name in (*OPTIONS, "max_new_tokens") if samples or name not in _NEED_SAMPLING]
    return {name: generation[name] for name in names if generation.get(name) is not None}


def unsupported_notice(generation: Mapping[str, Json]) -> str | None:
    """For a command that follows `generation`."""
    unsupported = _asked(generation, UNSUPPORTED)
    return f"jaxmp has no option for {some(unsupported, 8)} in the model's {GENERATION}." if unsupported else None


def unapplied_notice(generation: Mapping[str, Json], given: Container[str]) -> str | None:
    """What `generation` asks for that would change the text, apart from the options that the user has `given`."""
    followed = followed_options(generation, {})
    options = [name for name in _asked(followed, OPTIONS) if name not in given]
    unsupported = _asked(generation, UNSUPPORTED)
    if not options and not unsupported:
        return None
    notice = f"The model's {GENERATION} is not applied, apart from its stop tokens."
    if options:
        notice += f" To follow it, add {' '.join(_flag(key, generation[key]) for key in options)}."
    if unsupported:
        notice += f" jaxmp has no option for its {some(unsupported, 8)}."
    return notice


def _asked(generation: Mapping[str, Json], neutral: Mapping[str, Json]) -> list[str]:
    return [name for name in neutral if generation.get(name) not in (None, neutral[name])]


def _flag(key: str, value: Json) -> str:
    name = "--" + key.replace("_", "-")
    if value is True:
        return name
    texts = [str(each).replace("\n", "\\n") for each in (value if isinstance(value, list) else [value])]
    return " ".join(f"{name} {shlex.quote(text)}" for text in texts)
