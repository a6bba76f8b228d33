"""The options of `generate`, checked, and divided into those that shape the compiled loop and those that do not."""

import math
import numbers
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np

from jaxmp.decoding.limits import check_new_tokens, check_slots
from jaxmp.decoding.prompt import bucket
from jaxmp.decoding.protocol import Generator
from jaxmp.errors import JaxmpError, unknown, whole_number
from jaxmp.nn.ids import check_ids
from jaxmp.options.decoding import BEAM_RULES, DecodingOptions
from jaxmp.sharding.seeds import seed_key
from jaxmp.types import Array

_DEFAULT_TOP_K = 50  # as in transformers


@dataclass(frozen=True)
class StaticOptions:
    """Changing one of these compiles a new loop."""

    capacity: int  # room for new tokens
    lanes: int  # beams or samples per prompt
    beams: bool
    glm_rules: bool
    sample: bool
    top_k: int
    ngram: int
    rows_alone: bool  # whether each row draws the random numbers that it would draw in a batch of its own


class TracedOptions(NamedTuple):
    """These are arguments of the loop, so any value runs the same program. None leaves a feature's code out."""

    max_new_tokens: Array
    min_new_tokens: Array
    length_penalty: Array
    temperature: Array
    top_p: Array | None
    min_p: Array | None
    repetition_penalty: Array | None
    end_ids: Array
    allowed: Array  # [vocab] booleans
    seed: Array


def read_options(
    model: Generator, options: DecodingOptions, *, rows_alone: bool = False
) -> tuple[StaticOptions, TracedOptions]:
    """Check the options, and fill in the defaults that depend on the model."""
    if options.do_sample and options.temperature == 0:  # the limit of sampling as the temperature falls
        options = replace(options, do_sample=False, temperature=1.0, top_k=None, top_p=1.0, min_p=0.0)
    _check_counts(options)
    beams = bool(options.num_beams > 1)
    rules = options.beam_rules or model.beam_rules
    if rules not in BEAM_RULES:
        raise unknown("beam_rules", rules, BEAM_RULES)
    length_penalty = options.length_penalty
    if length_penalty is None:
        length_penalty = 1.0 if beams and rules == "transformers" else 0.0
    _check_range("length_penalty", length_penalty, -math.inf)
    _check_range("repetition_penalty", options.repetition_penalty, 0)
    _check_sampling(options)

    rows = model.embedding.rows
    static = StaticOptions(
        capacity=bucket(int(options.max_new_tokens)),
        lanes=int(options.num_beams if beams else options.num_return_sequences),
        beams=beams,
        glm_rules=rules == "glm",
        sample=bool(options.do_sample),
        top_k=min(_top_k(options), rows),
        ngram=whole_number("no_repeat_ngram_size", options.no_repeat_ngram_size, least=0),
        rows_alone=rows_alone and bool(options.do_sample),
    )
    check_slots(static.lanes, static.capacity)
    traced = TracedOptions(
        max_new_tokens=np.array(options.max_new_tokens, np.int32),
        min_new_tokens=np.array(options.min_new_tokens, np.int32),
        length_penalty=np.array(length_penalty, np.float32),
        temperature=np.array(options.temperature, np.float32),
        top_p=_unless_one(options.top_p),
        min_p=np.array(options.min_p, np.float32) if options.min_p else None,
        repetition_penalty=_unless_one(options.repetition_penalty),
        end_ids=_end_ids(model, options),
        allowed=np.ones(rows, bool) if model.tokenizer is None else model.tokenizer.allowed_ids(rows),
        seed=seed_key(options.seed),
    )
    return static, traced


def _check_counts(options: DecodingOptions) -> None:
    most = check_new_tokens(options.max_new_tokens)
    fewest = whole_number("min_new_tokens", options.min_new_tokens, least=0)
    if fewest > most:
        raise JaxmpError(f"min_new_tokens ({fewest}) is above max_new_tokens ({most}). Raise the latter.")
    beams = whole_number("num_beams", options.num_beams)
    returned = whole_number("num_return_sequences", options.num_return_sequences)
    independent_samples = options.do_sample and beams == 1
    if returned > beams and not independent_samples:
        raise JaxmpError(
            f"num_return_sequences ({returned}) is above num_beams ({beams}). "
            "Use more beams, or do_sample=True with one beam."
        )


def _check_sampling(options: DecodingOptions) -> None:
    _check_range("temperature", options.temperature, 0, hint=" For greedy decoding, leave it out.")
    _check_range("top_p", options.top_p, 0, 1)
    if options.min_p != 0:
        _check_range("min_p", options.min_p, 0, 1, hint=" 0 turns it off.")
    is_changed = {
        "temperature": options.temperature != 1,
        "top_k": bool(options.top_k),
        "top_p": options.top_p != 1,
        "min_p": options.min_p != 0,
    }
    changed = [name for name in is_changed if is_changed[name]]
    if changed and not options.do_sample:
        raise JaxmpError(f"{' and '.join(changed)} would have no effect without sampling. Add do_sample=True.")


def _check_range(name: str, value: object, above: float, most: float = math.inf, hint: str = "") -> None:
    if isinstance(value, numbers.Real) and math.isfinite(value) and above < float(value) <= most:
        return
    limits = ""
    if math.isfinite(above):
        limits += f" above {above}"
    if math.isfinite(most):
        limits += f" and at most {most}"
    raise JaxmpError(f"{name} must be a number{limits}, not {value!r}.{hint}")


def _top_k(options: DecodingOptions) -> int:
    """0 means no limit."""
    if not options.do_sample:
        return 0
    if options.top_k is None:
        return _DEFAULT_TOP_K
    return whole_number("top_k", options.top_k, least=0)


def _unless_one(value: float) -> np.ndarray | None:
    return None if value == 1 else np.array(value, np.float32)


def _end_ids(model: Generator, options: DecodingOptions) -> Array:
    rows = model.embedding.rows
    ids = options.eos_token_id
    if ids is None:
        # A config may name a stop token that the table lacks; it can never come.
        ids = [index for index in model.config.eos_token_id if index < rows]
    return check_ids(np.reshape(ids, -1), rows, "eos_token_id", model.tokenizer)
