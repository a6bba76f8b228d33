"""From a source text to a target text, with GLM, T5 or a causal model."""

from collections.abc import Mapping
from dataclasses import dataclass
from functools import cached_property, partial
from pathlib import Path

import jax

from jaxmp.data.examples import digest
from jaxmp.data.template import Template
from jaxmp.decoding.decoder import Decoder
from jaxmp.decoding.queue import continue_each
from jaxmp.errors import JaxmpError
from jaxmp.models.base import Model
from jaxmp.models.config import Config
from jaxmp.models.text_format import text_format_of
from jaxmp.nn.setup import placement_of
from jaxmp.options.decoding import DecodingOptions
from jaxmp.sharding.hosts import Hosts
from jaxmp.tasks.base import Scores, Task
from jaxmp.tasks.predictions import with_results
from jaxmp.tasks.preview import Preview, shown_pair
from jaxmp.tasks.reading import ParsedFiles, Reading, need_tokenizer
from jaxmp.tasks.seq2seq.data import read_split
from jaxmp.tasks.seq2seq.encoding import EncodedRecord, Encoder
from jaxmp.tasks.seq2seq.examples import Pairs
from jaxmp.tasks.seq2seq.layouts import Fields, Record, was_read_in_part
from jaxmp.tasks.seq2seq.options import SOURCE_LENGTH, TARGET_LENGTH, Seq2SeqOptions
from jaxmp.tasks.seq2seq.rouge import KINDS, rouge
from jaxmp.training.evaluation import mean_loss
from jaxmp.training.loss import lm_loss, reads_arrangement
from jaxmp.training.signals import stop_if_signalled
from jaxmp.types import Batch


@dataclass(frozen=True, kw_only=True)
class Seq2Seq(Seq2SeqOptions, Task):
    """The loss covers the target only. An evaluation generates, and scores by ROUGE.

    prompt: a template with {source}, or with any fields of the records. For GLM it may place the mask token.
    source_length, target_length: longer texts are truncated. The defaults are 512 and 128, if the positions allow.
    truncate: whether a long source loses its "start" or its "end". By default it loses its end; for GLM without a
        mask token in the prompt, its start.
    chat: whether a source is a user's turn in the model's chat format. By default, for chat models.
    mask_padding: hide the padding of GLM's context, which its own code attends to. Other models' is always hidden.
    ascii_quotes: replace curly quotes and en dashes, as GLM's news tasks do.

    The other options are `generate`'s. `max_new_tokens` defaults to `target_length`.
    """

    name = "seq2seq"
    metrics = {**dict.fromkeys(KINDS, max), "loss": min}

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.prompt is not None and not Template.of(self.prompt).fields:
            raise JaxmpError(
                f'The prompt must say where the text goes, as in "summarize: {{source}}", not {self.prompt!r}.'
            )

    def check(self, splits: Mapping[str, list[Path]]) -> None:
        for split, sources in splits.items():
            self._files.peek(sources, split)

    def longest_example(self, config: Config) -> tuple[int, int]:
        source = self.source_length or SOURCE_LENGTH
        target = self.target_length or TARGET_LENGTH
        if text_format_of(config).encoder_decoder:
            return source, target
        return source + target, target

    def read(self, sources: list[Path], split: str, reading: Reading) -> Pairs:
        encoder = Encoder(self, reading.model)
        records = encoder.with_contexts(self._files.take(sources, split))
        texts = digest(*((record.values, record.target, record.verbatim, record.chat) for record in records))
        stored = reading.tokenised(
            [self.identity(), texts], lambda: [record.to_json() for record in encoder.encode(records)]
        )
        encoded = [EncodedRecord.from_json(record) for record in stored]
        if not any(record.pairs for record in encoded):
            raise JaxmpError(
                f"No {split} example of {sources[0]} has a token to train on. Check that some assistant's turn has "
                "no weight of 0, and that any {% generation %} tags of the chat template enclose the answers."
            )
        lengths = encoder.lengths
        examples = Pairs(reading.model, records, encoded, lengths, self.mask_padding)
        tokenizer = need_tokenizer(reading.model)
        examples.prompt_format = encoder.format_of(records[0])
        examples.corrected = any(was_read_in_part(record, tokenizer) for record in records)
        without_target = f" Without a target: {examples.without_target:,}." if examples.without_target else ""
        reading.tell(
            f"{split}: {len(records):,} examples. Truncated: {examples.truncated_sources:,} sources to "
            f"{lengths.source} tokens, and {examples.truncated_targets:,} targets to {lengths.target}.{without_target}"
        )
        examples.unknowns(tokenizer).report(f"the {split} examples")
        return examples

    def preview(self, model: Model, sources: list[Path], reading: Reading) -> Preview:
        examples = self.read(sources, "train", reading)
        tokenizer = need_tokenizer(model)
        counts = {
            "examples": examples.count(),
            "truncated_sources": examples.truncated_sources,
            "truncated_targets": examples.truncated_targets,
            "unknown_tokens": examples.unknowns(tokenizer).count,
            "without_target": examples.without_target,
        }
        return Preview(shown_pair(model, examples.trained.pairs[0]), counts)

    @reads_arrangement
    def loss(self, model: Model, batch: Batch) -> tuple[jax.Array, jax.Array]:
        return lm_loss(model, batch, self.label_smoothing)

    def score(self, model: Model, examples: Pairs, batch_size: int) -> Scores:
        texts = self._generate(model, examples, batch_size)
        metrics = {
            "loss": mean_loss(model, examples, self.loss, batch_size),
            **rouge([record.target for record in examples.records], texts),
            "truncated_sources": examples.truncated_sources,
            "truncated_targets": examples.truncated_targets,
        }
        predictions = [
            with_results(record.row, {**record.values, "target": record.target, "prediction": text})
            for record, text in zip(examples.records, texts, strict=True)
        ]
        return Scores(metrics, predictions)

    @cached_property
    def _files(self) -> ParsedFiles[list[Record]]:
        fields = {name: name for name in Template.of(self.prompt or "{source}").fields}
        if "source" in fields:
            fields["source"] = self.source_field
        return ParsedFiles(partial(read_split, fields=Fields(fields, self.target_field)))

    def _generate(self, model: Model, examples: Pairs, batch_size: int) -> list[str]:
        """The model's text for each record."""
        hosts = Hosts(placement_of(model).mesh)
        options = DecodingOptions(
            max_new_tokens=examples.max_new_tokens,
            min_new_tokens=self.min_new_tokens,
            num_beams=self.num_beams,
            length_penalty=self.length_penalty,
            no_repeat_ngram_size=self.no_repeat_ngram_size,
        )
        decoder = Decoder(model, options)
        indices = range(examples.count())
        prompts = stop_if_signalled(hosts, lambda: [decoder.read(examples.asked.prompts([i])) for i in indices])
        texts = [""] * len(prompts)
        for ended in continue_each(decoder, prompts, batch_size):
            stop_if_signalled(hosts, lambda: None)
            for index, out in ended.items():
                texts[index] = model.tokenizer.decode(out.ids[0, : out.lengths[0]], skip_special_tokens=True).strip()
        return texts
