"""`generate` and `stream`: continuing one batch of prompts."""

from collections.abc import Iterator, Sequence
from dataclasses import fields

import numpy as np
from flax import nnx
from numpy.typing import ArrayLike

from jaxmp.decoding.decoder import Decoder
from jaxmp.decoding.prompt import Prompt
from jaxmp.decoding.results import Generated
from jaxmp.errors import JaxmpError
from jaxmp.options.decoding import DecodingOptions


def generate(
    model: nnx.Module,
    input_ids: ArrayLike | None = None,
    *,
    max_new_tokens: int = 32,
    min_new_tokens: int = 0,
    num_beams: int = 1,
    num_return_sequences: int = 1,
    length_penalty: float | None = None,
    no_repeat_ngram_size: int = 0,
    repetition_penalty: float = 1.0,
    eos_token_id: int | Sequence[int] | None = None,
    do_sample: bool = False,
    temperature: float = 1.0,
    top_k: int | None = None,
    top_p: float = 1.0,
    min_p: float = 0.0,
    stop_strings: str | Sequence[str] | None = None,
    seed: int = 0,
    beam_rules: str | None = None,
    **keywords: object,
) -> Generated:
    """Continue each row of `input_ids` [batch, seq], which may be padded on either side, with a mask.

    The options mean what they do in transformers; `keywords` are the model's own. `top_k` is 50 when
    sampling, unless given (0 turns it off). `eos_token_id` defaults to the config's, and `[]` never stops.
    `beam_rules` is "glm" or "transformers", and defaults by model. Ids that `model.tokenizer` lacks are never
    chosen. A row ends with the token that completes one of `stop_strings`, which beam search does not take.
    """
    options = DecodingOptions(
        max_new_tokens=max_new_tokens,
        min_new_tokens=min_new_tokens,
        num_beams=num_beams,
        num_return_sequences=num_return_sequences,
        length_penalty=length_penalty,
        no_repeat_ngram_size=no_repeat_ngram_size,
        repetition_penalty=repetition_penalty,
        eos_token_id=eos_token_id,
        do_sample=do_sample,
        temperature=temperature,
        top_k=top_k,
        top_p=top_p,
        min_p=min_p,
        stop_strings=stop_strings,
        seed=seed,
        beam_rules=beam_rules,
    )
    decoder = Decoder(model, options)
    prompt = decoder.read({"input_ids": input_ids, **keywords})
    rows = decoder.prefill(prompt, decoder.size_for(prompt.length))
    while decoder.running(rows).any():
        decoder.advance(rows)
    return decoder.results(rows, slice(len(prompt.last)))


def stream(model: nnx.Module, input_ids: ArrayLike | None = None, **keywords: object) -> Iterator[np.ndarray]:
    """As `generate`, but yields the ids as they are made, in arrays [rows, n] that join up to `generate`'s.

    So once every row has ended, a last array holds the padding up to `max_new_tokens`. It takes no beams. On several
    hosts, every process must take the same number of arrays.
    """
    names = {field.name for field in fields(DecodingOptions)}
    options = DecodingOptions(**{name: keywords.pop(name) for name in names & keywords.keys()})  # type: ignore[arg-type]
    decoder = Decoder(model, options)
    if decoder.static.beams:
        raise JaxmpError("stream takes no beams, since the best is known only at the end. Use generate.")
    prompt = decoder.read({"input_ids": input_ids, **keywords})
    return _streamed(decoder, prompt)  # so that mistakes raise here, and not at the first `next`


def _streamed(decoder: Decoder, prompt: Prompt) -> Iterator[np.ndarray]:
    rows = decoder.prefill(prompt, decoder.size_for(prompt.length))
    made = 0
    while decoder.running(rows).any():
        decoder.advance(rows, one_token=True)
        ids = decoder.results(rows, slice(len(prompt.last))).ids
        yield ids[:, made : made + 1]
        made += 1
    if made < decoder.options.max_new_tokens:
        yield ids[:, made:]
