"""Direct preference optimisation (Rafailov et al., 2023), made of the same pieces that a loop of one's own has."""

from collections.abc import Mapping
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx

from jaxmp.data.examples import digest
from jaxmp.errors import JaxmpError, warn
from jaxmp.models.base import Model
from jaxmp.models.config import Config
from jaxmp.models.text_format import text_format_of
from jaxmp.nn.adapters import adapters_of, without_adapters
from jaxmp.nn.arrangement import ARRANGEMENT
from jaxmp.tasks.base import Scores, Task
from jaxmp.tasks.dpo.data import Preference, read_split
from jaxmp.tasks.dpo.examples import AnswerEncoder, Preferences
from jaxmp.tasks.dpo.options import LENGTH, DPOOptions
from jaxmp.tasks.dpo.reference import as_it_started, load_reference, starts_as_its_base
from jaxmp.tasks.predictions import with_results
from jaxmp.tasks.preview import Preview, shown_pair
from jaxmp.tasks.reading import ParsedFiles, Reading, need_tokenizer
from jaxmp.tasks.seq2seq.encoding import EncodedRecord
from jaxmp.training.evaluation import map_batches
from jaxmp.training.frozen import Modules
from jaxmp.training.log_probs import token_log_probs
from jaxmp.training.loss import reads_arrangement
from jaxmp.types import Batch

_Metrics = dict[str, tuple[jax.Array, int]]


@dataclass(frozen=True, kw_only=True)
class DPO(DPOOptions, Task):
    """Raises the likelihood of each prompt's chosen answer over that of its rejected one, as TRL's `DPOTrainer` does.

    beta: the reward of an answer is `beta` times its log-likelihood less the reference's.
    reference: a checkpoint or a Hub name. By default, the reference is the model as it starts: under a new LoRA that
        is its base, which takes no memory, and otherwise a copy of the weights that are trained.
    source_length, target_length: a longer prompt loses its start, and a longer answer its end. Both default to 512.
    chat: put plain texts in the model's chat format. Conversations always are.

    Dropout is off, since it would give rewards to a model that has not changed.
    """

    name = "dpo"
    metrics = {"loss": min, "reward_accuracy": max, "reward_margin": max}

    def check(self, splits: Mapping[str, list[Path]]) -> None:
        for split, sources in splits.items():
            self._files.peek(sources, split)

    def longest_example(self, config: Config) -> tuple[int, int]:
        source = self.source_length or LENGTH
        target = self.target_length or LENGTH
        return (source if text_format_of(config).encoder_decoder else source + target), target

    def planned(self, config: Config, batch: Batch, *, has_adapters: bool) -> dict[str, object]:
        pairs = {name: np.stack([x, x], 1) for name, x in batch.items()}
        frozen = {} if has_adapters and self.reference is None else {"reference": config.build}
        return {"batch": pairs, "loss_fn": self.loss, "frozen": frozen}

    def read(self, sources: list[Path], split: str, reading: Reading) -> Preferences:
        preferences = self._files.take(sources, split)
        encoder = AnswerEncoder(self, reading.model, preferences)
        texts = digest(*((record.values, record.target, record.chat) for record in encoder.records))
        stored = reading.tokenised([self.identity(), texts], lambda: [each.to_json() for each in encoder.encode()])
        examples = Preferences(reading.model, preferences, encoder, list(map(EncodedRecord.from_json, stored)))
        answers = examples.answers
        reading.tell(
            f"{split}: {len(examples):,} examples. Truncated: {answers.truncated_sources // 2:,} prompts to "
            f"{encoder.lengths.source} tokens, and {answers.truncated_targets:,} answers to {encoder.lengths.target}."
        )
        if examples.indistinct:
            warn(
                f"In {examples.indistinct:,} of the {split} examples both answers have the same tokens, so they teach "
                "nothing. If they differ only past the limit, raise --target-length."
            )
        answers.unknowns(need_tokenizer(reading.model)).report(f"the {split} examples")
        return examples

    def preview(self, model: Model, sources: list[Path], reading: Reading) -> Preview:
        examples = self.read(sources, "train", reading)
        chosen, rejected = (shown_pair(model, pair) for pair in examples.layout.pairs[:2])
        counts = {
            "examples": len(examples),
            "truncated_sources": examples.answers.truncated_sources // 2,
            "truncated_targets": examples.answers.truncated_targets,
            "unknown_tokens": examples.answers.unknowns(need_tokenizer(model)).count,
            "equal_answers": examples.indistinct,
        }
        return Preview(f"Chosen:\n{chosen}\n\nRejected:\n{rejected}", counts)

    def frozen_in_training(self, model: Model, trainable: object, run: Path | None) -> Modules:
        if any(dict(adapter.settings).get("dropout") for adapter in adapters_of(model).values()):
            warn("The dpo task trains without dropout, so that of the adapters has no effect.")
        if self.reference is not None:
            return {"reference": load_reference(self.reference, model)}
        return {} if starts_as_its_base(model, trainable, run) else {"reference": as_it_started(model, run)}

    def frozen_in_evaluation(self, model: Model) -> Modules:
        if self.reference is not None:
            return {"reference": load_reference(self.reference, model)}
        if not adapters_of(model):
            raise JaxmpError("Rewards need a reference. Give the model that the run started from, as --reference.")
        return {}

    @reads_arrangement
    def loss(self, model: Model, batch: Batch, reference: Model | None = None) -> tuple[jax.Array, int, _Metrics]:
        """The summed loss of a batch of `batches`, its number of examples, and the metrics, for `train_step`."""
        losses, metrics = _by_example(self._rewards(model, batch, reference))
        return losses.sum(), len(losses), {name: (values.sum(), len(values)) for name, values in metrics.items()}

    def score(self, model: Model, examples: Preferences, batch_size: int, reference: Model | None = None) -> Scores:
        others = {} if reference is None else {"reference": reference}
        rewards = np.concatenate(list(map_batches(model, self._rewards, examples, batch_size, others=others)))
        losses, metrics = _by_example(jnp.asarray(rewards))
        means = {name: float(np.mean(np.asarray(x, np.float64))) for name, x in {"loss": losses, **metrics}.items()}
        predictions = [
            with_results(preference.row, {"chosen_reward": chosen, "rejected_reward": rejected})
            for preference, (chosen, rejected) in zip(examples.preferences, rewards.tolist(), strict=True)
        ]
        return Scores(means, predictions)

    def _rewards(self, model: Model, batch: Batch, reference: Model | None = None) -> jax.Array:
        """[examples, 2]: those of the chosen and the rejected answer."""
        policy = nnx.merge(*nnx.split(model))
        policy.eval()
        rows = {name: x if name == ARRANGEMENT else x.reshape(-1, *x.shape[2:]) for name, x in batch.items()}
        base = token_log_probs(without_adapters(model) if reference is None else reference, rows)
        log_ratios = token_log_probs(policy, rows) - jax.lax.stop_gradient(base)
        return self.beta * log_ratios.sum(1).reshape(-1, 2)

    @cached_property
    def _files(self) -> ParsedFiles[list[Preference]]:
        return ParsedFiles(read_split)


def _by_example(rewards: jax.Array) -> tuple[jax.Array, dict[str, jax.Array]]:
    """The losses and the metrics."""
    chosen, rejected = rewards.T
    margin = chosen - rejected
    metrics = {
        "reward_accuracy": margin > 0,
        "reward_margin": margin,
        "chosen_reward": chosen,
        "rejected_reward": rejected,
    }
    return -jax.nn.log_sigmoid(margin), metrics
