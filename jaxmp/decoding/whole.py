"""A call of `generate` as one program, from which `plan` reads its memory and traffic."""

import jax
import numpy as np
from flax import nnx

from jaxmp.decoding import loop, passes
from jaxmp.decoding.decoder import Decoder
from jaxmp.decoding.loop import Pause, Progress
from jaxmp.decoding.options import TracedOptions
from jaxmp.decoding.passes import Past
from jaxmp.decoding.prompt import Origin, Prompt
from jaxmp.decoding.search import Hypotheses
from jaxmp.decoding.weights import for_prompts, for_steps, moved, paths_to_move
from jaxmp.nn.inputs import Inputs
from jaxmp.sharding.compiler import compiler_options
from jaxmp.types import Array


def lower_whole(decoder: Decoder, prompt: Prompt, weights: nnx.State) -> jax.stages.Lowered:
    """`weights` stand in for the model's own, and have their shardings."""
    prompt = decoder.filled(prompt)
    graphdef, size = decoder.graphdef, decoder.size_for(prompt.length)
    first_length = decoder.first_length(prompt)
    starts = np.arange(first_length, prompt.last.max() + 1, decoder.part, dtype=np.int32)

    def whole(
        weights: nnx.State,
        head: Inputs,
        part: Inputs,
        origin: Origin,
        traced: TracedOptions,
        progress: Progress,
        pause: Pause,
    ) -> Hypotheses:
        # The barriers stand for the ends of the programs.
        if paths := paths_to_move(decoder.model):
            weights = nnx.merge_state(weights, jax.lax.optimization_barrier(moved(graphdef, paths, weights)))

        def read_part(past: Past, start: Array) -> tuple[Past, None]:
            model = for_prompts(graphdef, weights)
            return passes.read_more(model, size, past, part, start, origin, progress.visible[:, 0]), None

        past = passes.read_first(for_prompts(graphdef, weights), size, head, origin.last)
        if len(starts):
            past, _ = jax.lax.scan(read_part, jax.lax.optimization_barrier(past), starts)
        past = jax.lax.optimization_barrier(past)
        model = for_steps(graphdef, weights)
        return loop.advance(model, decoder.static, size, traced, origin, past, progress, pause)[-1]

    program = jax.jit(
        whole,
        compiler_options=compiler_options(
            decoder.placement, training=False, decoding=True, quantized=decoder.is_quantized
        ),
    )
    return program.lower(
        weights,
        prompt.head(first_length),
        prompt.tokens(0, decoder.part),
        prompt.origin(size.prompt),
        decoder.traced,
        Progress.start(decoder.static, prompt.visible(size.slots)),
        Pause(decoder.traced.max_new_tokens, np.array(False)),
    )


def shapes_of_cache(decoder: Decoder, prompt: Prompt) -> list[jax.ShapeDtypeStruct]:
    """Those of the KV cache's arrays, which are [layers, batch, heads, slots, head_dim]."""
    prompt = decoder.filled(prompt)

    def read(weights: nnx.State) -> Past:
        head = prompt.head(decoder.first_length(prompt))
        model = for_prompts(decoder.graphdef, weights)
        return passes.read_first(model, decoder.size_for(prompt.length), head, prompt.last)

    return jax.tree.leaves(jax.eval_shape(read, decoder.weights).layers)
