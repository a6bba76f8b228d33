"""What a run's checkpoints hold beside the weights and the optimiser state."""

import json
import math
from collections.abc import Mapping
from dataclasses import dataclass, field

from flax import nnx

from jaxmp.checkpoint.model import describe_model
from jaxmp.checkpoint.signature import Signature, compute_model_signature
from jaxmp.nn.adapters import describe_adapters
from jaxmp.nn.quantized import quantization_of
from jaxmp.training.frozen import Modules
from jaxmp.training.logs import Row
from jaxmp.types import Json


@dataclass
class RunState:
    """Stored in `jaxmp.json` under "run", so the names are permanent."""

    # These four identify the run. One without a folder can never resume, and leaves them empty.
    identity: dict[str, dict[str, Json]] = field(default_factory=dict)  # facts of the "model" and the "data"
    first_weights: Signature = field(default_factory=dict)
    frozen_weights: dict[str, Signature] = field(default_factory=dict)  # of the step's frozen modules, by name
    judged_by: str = ""  # a hash of the metric and the evaluation data

    tracking_id: str = ""  # the run's at the trackers, once it has reported to one

    best_step: int | None = None
    best_value: float | None = None
    evaluations_since_best: int = 0
    loss_sum: float = 0.0  # since the last logged step
    loss_count: int = 0
    unevaluated: Row | None = None  # the row of a step whose evaluation was interrupted
    last_row: Row = field(default_factory=dict)

    def add_loss(self, loss: float) -> None:
        self.loss_sum += loss
        self.loss_count += 1

    def take_mean_loss(self) -> float:
        """The mean since the last call."""
        mean = self.loss_sum / self.loss_count if self.loss_count else math.nan
        self.loss_sum = 0.0
        self.loss_count = 0
        return mean

    def add_score(self, step: int, value: float, maximize: bool) -> None:
        """Note an evaluation's value of the metric that decides the best step."""
        if self.best_value is None:
            is_better = True
        elif maximize:
            is_better = value > self.best_value
        else:
            is_better = value < self.best_value

        if is_better and math.isfinite(value):
            self.best_step = step
            self.best_value = value
            self.evaluations_since_best = 0
        else:
            self.evaluations_since_best += 1

    def forget_best(self) -> None:
        self.best_step = None
        self.best_value = None
        self.evaluations_since_best = 0


def new_state(model: nnx.Module, others: Modules, data_facts: Mapping[str, object], judged_by: str) -> RunState:
    description = describe_model(model)
    model_facts = {
        "architecture": description.get("architecture"),
        **description.get("config", {}),
        "adapters": describe_adapters(model).get("adapters"),
        "quantize": quantization_of(model),
    }
    # Through JSON, so that it compares equal to a stored one, whose tuples have become lists.
    identity = json.loads(json.dumps({"model": model_facts, "data": data_facts}))
    frozen_weights = {name: compute_model_signature(module) for name, module in others.items()}
    return RunState(identity, compute_model_signature(model), frozen_weights, judged_by)
