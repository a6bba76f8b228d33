"""The core that `generate`, `stream`, the queue of prompts and conversations share: prefill, and then advance."""

import math
import time
from collections.abc import Mapping
from dataclasses import dataclass, fields
from functools import partial
from typing import cast

import jax
import numpy as np
from flax import nnx
from jax.sharding import Mesh

from jaxmp.decoding.limits import check_cache_fits
from jaxmp.decoding.loop import Pause, Progress
from jaxmp.decoding.options import read_options
from jaxmp.decoding.passes import Past
from jaxmp.decoding.programs import Shapes, programs_for
from jaxmp.decoding.prompt import Origin, Prompt, bucket_of_rows, read_prompt
from jaxmp.decoding.protocol import Generator, can_generate
from jaxmp.decoding.results import Generated, results_of
from jaxmp.decoding.search import Hypotheses
from jaxmp.decoding.slots import CacheSize
from jaxmp.decoding.stops import StopStrings
from jaxmp.decoding.weights import paths_to_move
from jaxmp.errors import JaxmpError, unknown
from jaxmp.nn.inputs import Inputs
from jaxmp.nn.quantized import quantization_of
from jaxmp.nn.setup import placement_of
from jaxmp.options.decoding import DecodingOptions
from jaxmp.sharding.compilation_cache import enable_compilation_cache
from jaxmp.sharding.tracing import is_traced, staging

# A prompt is read in parts of this many tokens, which bound its activations. A GPU needs more to be kept busy.
CPU_PART = 512
GPU_PART = 2048
_SMALLEST_PART = 128

# A running program cannot be interrupted, so the loop returns to the host a few times a second.
_SECONDS_A_CALL = 0.25
_FEWEST_TOKENS_A_CALL = 4
_TOKENS_ON_SEVERAL_HOSTS = 16  # they must all make the same calls, so they cannot go by the clock


@dataclass
class Rows:
    """Prompts that are being continued. All but `past` is on the host."""

    size: CacheSize
    past: Past
    origin: Origin
    progress: Progress
    found: Hypotheses | None = None  # after the first token


class Decoder:
    """A model, as it is now, with checked options. With `rows_alone`, each row samples as it would by itself."""

    def __init__(self, model: object, options: DecodingOptions, *, rows_alone: bool = False) -> None:
        enable_compilation_cache()
        if not can_generate(model):
            raise JaxmpError(
                f"{type(model).__name__} cannot generate. generate takes a decoder or encoder-decoder from "
                "jaxmp.load or jaxmp.models, or a subclass of one."
            )
        self.model: Generator = model
        self.options = options
        self.static, self.traced = read_options(model, options, rows_alone=rows_alone)
        self.stops = StopStrings.of(model, options)
        self.graphdef, self.weights = nnx.split(model)
        self.placement = placement_of(model).for_generation()
        self.is_quantized = quantization_of(cast(nnx.Module, model)) is not None
        self.programs = programs_for(self.placement, self.is_quantized)
        self.part = CPU_PART if self.placement.platform == "cpu" else GPU_PART
        self._to_move = paths_to_move(model)
        self._several_hosts = isinstance(self.placement.mesh, Mesh) and self.placement.mesh.is_multi_process
        self._tokens_a_call = _TOKENS_ON_SEVERAL_HOSTS if self._several_hosts else _FEWEST_TOKENS_A_CALL

    def read(self, keywords: Mapping[str, object]) -> Prompt:
        """Check the model's keywords on the host."""
        if staging() or is_traced(dict(keywords)):
            raise JaxmpError("generate compiles its own loop, so it cannot run inside jit or grad. Call it outside.")
        for name in keywords:
            if name not in self.model.keywords:
                option_names = [field.name for field in fields(self.options)]
                raise unknown("option of generate", name, [*option_names, *self.model.keywords])
        return read_prompt(self.model, self.model.prepare(keywords), self.options.max_new_tokens)

    def filled(self, prompt: Prompt) -> Prompt:
        """With idle rows added, so that few batch sizes need programs, and the batch's shards are equal."""
        return prompt.with_rows(self.rows_for(len(prompt.last)))

    def rows_for(self, count: int) -> int:
        shards = self.placement.ways("batch")
        return shards * bucket_of_rows(math.ceil(count / shards), self.placement.is_on_cpu)

    def size_for(self, length: int) -> CacheSize:
        """The cache for prompts of up to `length` tokens."""
        part = self.part if length > self.part else 0
        return CacheSize(length, self.static.lanes, self.static.capacity, part)

    def enlarged(self, past: Past | None, prompt: Prompt, size: CacheSize) -> Past:
        """`past`, or else nothing, with empty slots added until it has the shapes that `prefill` would give."""
        return self.programs.enlarge(self.placement, self._checked_shapes(self._first_pass(prompt, size)), past)

    def prefill(self, prompt: Prompt, size: CacheSize) -> Rows:
        first_pass = self._first_pass(prompt, size)
        self._checked_shapes(first_pass)
        past = self.programs.prefill(*first_pass)
        return self.prefill_from(self.first_length(prompt), past, prompt, size)

    def prefill_packed(self, inputs: Inputs) -> Past:
        self._move_weights()
        return self.programs.prefill_packed(self.graphdef, self.weights, inputs)

    def prefill_from(self, start: int, past: Past, prompt: Prompt, size: CacheSize) -> Rows:
        """Read the rest of a prompt whose tokens before the slot `start` are in `past`, which is used up."""
        count = len(prompt.last)
        prompt = self.filled(prompt)
        origin = prompt.origin(size.prompt)
        visible = prompt.visible(size.slots)
        end = int(origin.last.max()) + 1
        while start < end:
            length = min(max(1 << (end - start - 1).bit_length(), _SMALLEST_PART), self.part)
            tokens = prompt.tokens(start, length)
            past = jax.block_until_ready(past)  # so that Ctrl-C has only one part to wait for
            past = self.programs.prefill_more(
                self.graphdef, size, self.weights, past, tokens, np.int32(start), origin, visible
            )
            start += length
        progress = Progress.start(self.static, visible)
        progress.stopped[count:] = True
        return Rows(size, past, origin, progress)

    def advance(self, rows: Rows, *, one_token: bool = False, until_a_row_ends: bool = False) -> None:
        """Make tokens for a moment."""
        one_token |= self.stops is not None
        pause = Pause(np.array(1 if one_token else self._tokens_a_call, np.int32), np.array(until_a_row_ends))
        made_before = rows.progress.made
        started = time.perf_counter()
        decode = partial(self.programs.decode, self.graphdef, self.static, rows.size, self.weights, self.traced)
        rows.past, *for_the_host = decode(rows.origin, rows.past, rows.progress, pause)
        rows.progress, rows.found = jax.tree.map(np.array, for_the_host)
        if not rows.progress.finite.all():
            raise JaxmpError(
                "The model's logits are not finite. Its weights or inputs hold NaN, or float16 overflowed: "
                'try dtype="bfloat16" or "float32".'
            )
        if self.stops is not None:
            rows.progress = self.stops.applied(rows.progress, rows.origin.history)
        if not self._several_hosts:
            tokens_a_second = (rows.progress.made - made_before).max() / (time.perf_counter() - started)
            self._tokens_a_call = max(int(tokens_a_second * _SECONDS_A_CALL), _FEWEST_TOKENS_A_CALL)

    def running(self, rows: Rows) -> np.ndarray:
        """[batch] booleans."""
        return np.asarray(rows.progress.active(self.traced.max_new_tokens).any(1))

    def results(self, rows: Rows, which: slice) -> Generated:
        assert rows.found is not None
        found = jax.tree.map(lambda x: x[which], rows.found)
        return results_of(found, self.model, self.options, self.traced.end_ids)

    def first_length(self, prompt: Prompt) -> int:
        """How many tokens the first pass reads."""
        return min(prompt.length, self.part) if prompt.can_be_cut else prompt.length

    def _checked_shapes(self, first_pass: tuple[object, ...]) -> Shapes:
        """Those of what `prefill` would make. It is refused if the devices cannot hold it."""
        past = self.programs.prefill.trace(*first_pass).out_info
        check_cache_fits(past.layers, self.placement)
        return Shapes.of(past)

    def _first_pass(self, prompt: Prompt, size: CacheSize) -> tuple[object, ...]:
        self._move_weights()
        prompt = self.filled(prompt)
        return self.graphdef, size, self.weights, prompt.head(self.first_length(prompt)), prompt.last

    def _move_weights(self) -> None:
        if self._to_move:
            moved = self.programs.move(self.graphdef, self._to_move, self.weights)
            self.weights = nnx.merge_state(self.weights, moved)
            self._to_move = ()
