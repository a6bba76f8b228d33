"""Everything that the training loop needs to know about a run, besides its step function."""

from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

from jaxmp.data.examples import Examples
from jaxmp.options.training import TrainerOptions
from jaxmp.training.logs import Row
from jaxmp.training.optimizer import AdamW
from jaxmp.training.packer import Packer
from jaxmp.training.run_state import RunState
from jaxmp.types import Json

Callback = Callable[[Row], object]


@dataclass(frozen=True, kw_only=True)
class Job:
    options: TrainerOptions  # already checked
    steps: int  # in all, whether the options give steps or epochs
    microbatch_size: int
    out: Path | None

    data: Examples
    packer: Packer | None
    adamw: AdamW | None  # None for any other optimiser, whose learning rate is not known

    eval_data: Examples | None
    evaluate: Callable[[], dict[str, float]] | None
    evaluation_fingerprint: Callable[[], object]  # changes when earlier scores are no longer comparable

    callbacks: tuple[Callback, ...]
    record: dict[str, Json]  # for options.toml and the checkpoints

    def has_steps_left(self, step: int, state: RunState) -> bool:
        patience = self.options.patience
        is_out_of_patience = patience is not None and state.evaluations_since_best >= patience
        return step < self.steps and not is_out_of_patience

    def evaluates_at(self, step: int) -> bool:
        interval = self.options.eval_interval or self.steps
        return self.evaluate is not None and (step == self.steps or step % interval == 0)

    def logs_at(self, step: int) -> bool:
        return step == self.steps or step % self.options.log_interval == 0 or self.evaluates_at(step)
