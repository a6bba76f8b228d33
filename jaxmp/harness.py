"""A jaxmp model as a back end of EleutherAI's lm-evaluation-harness. It needs the extra `harness`.

python -m jaxmp.harness --model jaxmp --model_args pretrained=run/ --tasks hellaswag
"""

import dataclasses
from collections import Counter, defaultdict
from collections.abc import Mapping, Sequence
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx
from lm_eval.api.instance import Instance
from lm_eval.api.model import TemplateLM
from lm_eval.api.registry import register_model
from lm_eval.models.utils import normalize_gen_kwargs
from lm_eval.utils import get_rolling_token_windows, make_disjoint_window

from jaxmp.api import load
from jaxmp.data.padding import IGNORED, Arrays, padded, padding_mask
from jaxmp.data.tokenizers.chat_template import ChatTemplate
from jaxmp.data.tokenizers.messages import Chat, Messages
from jaxmp.decoding.decoder import Decoder
from jaxmp.decoding.prompt import bucket
from jaxmp.decoding.queue import continue_each
from jaxmp.decoding.stops import before_stop
from jaxmp.errors import JaxmpError, unknown, whole_number
from jaxmp.kernels.array_ops import pad_to, round_up
from jaxmp.models.base import Model
from jaxmp.nn.losses import log_probs_of
from jaxmp.nn.setup import placement_of
from jaxmp.options.decoding import DecodingOptions
from jaxmp.sharding.mesh import KNOWN_AXES, make_mesh
from jaxmp.tasks.reading import need_tokenizer
from jaxmp.training.batch import place_batch
from jaxmp.training.loss import prepare_batch
from jaxmp.types import Json

__all__ = ["HarnessModel"]

_DEFAULT_LENGTH = 2048  # the harness's own, for a model that names no limit
_POSITIONS_AT_ONCE = 32  # of each row, whose logits exist together
_Tokens = tuple[list[int], list[int]]  # a context and its continuation


@register_model("jaxmp")
class HarnessModel(TemplateLM):
    """A causal model or T5, for `lm_eval.simple_evaluate(HarnessModel(model), tasks=[...])`.

    pretrained: a model, or what `jaxmp.load` opens. The `options` are then `load`'s, and the sizes of `make_mesh`.
    max_length: the most tokens that the model reads. A longer context loses its start.
    device, max_batch_size: the harness passes them to every back end. The mesh and `batch_size` decide here.
    """

    def __init__(
        self,
        pretrained: Model | str,
        *,
        batch_size: int | str = 8,
        max_length: int | None = None,
        device: str | None = None,
        max_batch_size: int | None = None,
        **options: Json,
    ) -> None:
        super().__init__()
        self.model = _opened(pretrained, options)
        text_format = self.model.text_format
        if text_format.answers_in_blank or not self.model.generates:
            raise JaxmpError(f"The harness scores causal models and T5, not {type(self.model).__name__}.")
        if not str(batch_size).isdecimal():
            raise JaxmpError(f"batch_size must be a number, such as 8, not {batch_size!r}.")
        self.batch_size = whole_number("batch_size", int(batch_size))
        self.backend = "seq2seq" if text_format.encoder_decoder else "causal"
        trained_length = getattr(self.model.config, "max_positions", None)
        limit = max_length or self.model.position_limit or trained_length or _DEFAULT_LENGTH
        self.max_length = whole_number("max_length", limit)
        self._tokenizer = need_tokenizer(self.model)

    @property
    def eot_token_id(self) -> int:
        end = self._tokenizer.specials.roles.get("eos")
        return self.model.config.eos_token_id[0] if end is None else end

    @property
    def prefix_token_id(self) -> int:
        start = self._tokenizer.specials.roles.get("bos")
        return self.eot_token_id if start is None else start

    @property
    def tokenizer_name(self) -> str:
        """The harness names its caches by it."""
        return self._tokenizer.fingerprint()

    def tok_encode(self, string: str, add_special_tokens: bool | None = None, **_: object) -> list[int]:
        return self._tokenizer.encode(string, add_special_tokens is not False)

    def apply_chat_template(self, chat_history: Messages, add_generation_prompt: bool = True) -> str:
        """Without a generation prompt, the last turn is left open."""
        template = self._tokenizer.chat_format()
        if not isinstance(template, ChatTemplate):
            raise JaxmpError("The harness needs the chat as text, but this tokenizer has no Jinja template. Give one.")
        text = template.render(Chat(chat_history), add_generation_prompt=add_generation_prompt).text
        last = str(chat_history[-1]["content"]).strip()
        return text if add_generation_prompt else text[: text.rindex(last) + len(last)]

    def loglikelihood_rolling(self, requests: Sequence[Instance], disable_tqdm: bool = False) -> list[float]:
        owners, windows = [], []
        for number, request in enumerate(requests):
            ids = self.tok_encode(request.args[0])
            for window in get_rolling_token_windows(ids, self.prefix_token_id, self.max_length, context_len=1):
                owners.append(number)
                windows.append(make_disjoint_window(window))
        scores = [score for score, _ in self._score(windows)]
        return np.bincount(np.array(owners, int), scores, minlength=len(requests)).tolist()

    def generate_until(self, requests: Sequence[Instance], disable_tqdm: bool = False) -> list[str]:
        by_options = defaultdict(list)
        repeats: Counter[str] = Counter()
        for number, request in enumerate(requests):
            context, keywords = request.args
            options = self._decoding_options(keywords)
            if options.do_sample:  # a prompt's sample depends on the seed alone, so each repeat takes the next
                options = dataclasses.replace(options, seed=options.seed + repeats[context])
                repeats[context] += 1
            by_options[options].append(number)
        texts = [""] * len(requests)
        for options, numbers in by_options.items():
            room = self.max_length - (options.max_new_tokens if self.backend == "causal" else 0)
            if room < 1:
                raise JaxmpError(f"max_gen_toks leaves no room for a prompt in {self.max_length} tokens. Lower it.")
            decoder = Decoder(self.model, options, rows_alone=True)
            contexts = [self.tok_encode(requests[number].args[0]) or [self.prefix_token_id] for number in numbers]
            prompts = [decoder.read({"input_ids": [ids[-room:]]}) for ids in contexts]
            for ended in continue_each(decoder, prompts, self.batch_size):
                for index, out in ended.items():
                    text = self._tokenizer.decode(out.ids[0, : out.lengths[0]], skip_special_tokens=True)
                    texts[numbers[index]] = before_stop(text, options.stop_strings or ())
        for request, text in zip(requests, texts, strict=True):
            self.cache_hook.add_partial("generate_until", request.args, text)
        return texts

    def _loglikelihood_tokens(
        self, requests: Sequence[tuple[tuple[str, str], list[int], list[int]]], **_: object
    ) -> list[tuple[float, bool]]:
        scores = self._score([(context, continuation) for _, context, continuation in requests])
        for (texts, *_ids), score in zip(requests, scores, strict=True):
            self.cache_hook.add_partial("loglikelihood", texts, score)
        return scores

    def _decoding_options(self, keywords: Mapping[str, Json]) -> DecodingOptions:
        given = dict(normalize_gen_kwargs(dict(keywords)))
        given["max_new_tokens"] = given.pop("max_gen_toks")
        given["stop_strings"] = tuple(filter(None, given.pop("until"))) or None
        if not given["do_sample"]:
            given.pop("temperature", None)
        known = [field.name for field in dataclasses.fields(DecodingOptions)]
        for name in given.keys() - known:
            raise unknown("generation option", name, known)
        return DecodingOptions(**given)

    def _score(self, pairs: Sequence[_Tokens]) -> list[tuple[float, bool]]:
        """Each continuation's log-likelihood, and whether greedy decoding would give it."""
        graphdef, state = nnx.split(self.model)
        longest_first = sorted(range(len(pairs)), key=lambda number: -sum(map(len, pairs[number])))
        scores: dict[int, tuple[float, bool]] = {}
        for start in range(0, len(pairs), self.batch_size):
            numbers = longest_first[start : start + self.batch_size]
            filling = numbers[:1] * (self.batch_size - len(numbers))  # so that all batches have one size
            batch = self._batch([pairs[number] for number in numbers + filling])
            prepare_batch(self.model, batch)  # it names a bad id
            sums, greedy = jax.device_get(_scores(graphdef, state, place_batch(batch, placement_of(self.model))))
            scores |= dict(zip(numbers, zip(sums.tolist(), greedy.tolist(), strict=True), strict=False))
        return [scores[number] for number in range(len(pairs))]

    def _batch(self, pairs: Sequence[_Tokens]) -> Arrays:
        """Each label is at the position that predicts it."""
        most = self.max_length
        if self.backend == "seq2seq":
            rows = [context[-most:] for context, _ in pairs]
            labels = [continuation[-most:] for _, continuation in pairs]
        elif any(len(continuation) > most for _, continuation in pairs):
            raise JaxmpError(f"A continuation is longer than max_length, {most} tokens. Raise that.")
        else:
            rows = [(context + continuation)[-most - 1 : -1] for context, continuation in pairs]
            labels = [[IGNORED] * (len(row) - len(last)) + last for row, (_, last) in zip(rows, pairs, strict=True)]
        width, label_width = (min(bucket(max(map(len, each))), most) for each in (rows, labels))
        return {
            "input_ids": padded(rows, width),
            "attention_mask": padding_mask(rows, width),
            "labels": padded(labels, label_width, IGNORED),
        }


def _opened(pretrained: Model | str, options: Mapping[str, Json]) -> Model:
    if isinstance(pretrained, nnx.Module):
        if options:
            raise JaxmpError(f"{', '.join(options)} would be for loading, but the model is loaded. Leave that out.")
        return pretrained
    sizes = {name: size for name, size in options.items() if name in KNOWN_AXES}
    others = {name: value for name, value in options.items() if name not in KNOWN_AXES}
    return load(pretrained, mesh=make_mesh(**sizes) if sizes else None, **others)


@partial(jax.jit, static_argnums=0)
def _scores(graphdef: nnx.GraphDef[Model], state: nnx.State, batch: Arrays) -> tuple[jax.Array, jax.Array]:
    """For each row, the sum of its labels' log-probabilities, and whether each label is the likeliest token."""
    model = nnx.merge(graphdef, state, copy=True)
    model.eval()
    inputs, labels = prepare_batch(model, batch)

    def in_chunks(x: jax.Array, fill: int) -> jax.Array:
        x = pad_to(x, 1, round_up(x.shape[1], _POSITIONS_AT_ONCE), fill=fill)
        return x.reshape(len(x), -1, _POSITIONS_AT_ONCE, *x.shape[2:]).swapaxes(0, 1)

    def of_chunk(chunk: tuple[jax.Array, jax.Array]) -> tuple[jax.Array, jax.Array]:
        hidden, targets = chunk
        logits = model.logits(hidden)
        return log_probs_of(logits, targets).sum(1), ((logits.argmax(-1) == targets) | (targets < 0)).all(1)

    chunks = in_chunks(model.features(inputs), 0), in_chunks(jnp.asarray(labels), IGNORED)
    sums, greedy = jax.lax.map(of_chunk, chunks)
    settle = placement_of(model).settle
    return settle(sums.sum(0), (None,)), settle(greedy.all(0), (None,))


if __name__ == "__main__":
    from lm_eval.__main__ import cli_evaluate

    cli_evaluate()
