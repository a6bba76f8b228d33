"""The options of `Trainer`, `train_step` and `AdamW`, whose docstrings describe them."""

from dataclasses import KW_ONLY, dataclass

from jaxmp.options.flag import JOB, Section

EVALUATION = Section("Evaluation")
_OPTIMIZER = Section("Optimiser (AdamW)")

DECAYS = ("constant", "linear", "cosine")
RUNNERS = ("auto", "scanned", "unrolled")


@dataclass(frozen=True, kw_only=True)
class TrainerOptions:
    """How long a run is, and when it logs, evaluates and saves."""

    steps: int | None = JOB.flag(
        None, "Optimiser steps in all, those of earlier starts included.", aliases=["--train-iters"]
    )
    epochs: float | None = JOB.flag(None, shown_default="1, without --steps")
    batch_size: int = JOB.flag(8, "Examples a step, over all devices.")
    seed: int = JOB.flag(0, "For the data's order, dropout and new weights.")
    pack: bool = JOB.flag(True, "Leave the padding out of a step, wherever results stay the same.", negatable=True)
    save_interval: int = JOB.flag(500, "In steps.")
    # In Python, None keeps all.
    keep: int | None = JOB.flag(2, "How many of the latest checkpoints stay, beside the best. 0 keeps all.")
    log_interval: int = JOB.flag(10, "In steps.")
    profile: bool = JOB.flag(False, "Trace three steps, for TensorBoard or Perfetto.")
    report_to: tuple[str, ...] = JOB.flag((), "Trackers, of wandb, mlflow and trackio.", metavar="NAME,...")

    eval_interval: int | None = EVALUATION.flag(None, shown_default="only at the end")
    eval_batch_size: int | None = EVALUATION.flag(None, shown_default="a microbatch")
    patience: int | None = EVALUATION.flag(None, "Stop after this many evaluations without a new best.")

    # On the command line, the task and --quiet decide these.
    best: str = "loss"
    maximize: bool = False
    adapter_only: bool = False
    progress: bool = True


@dataclass(frozen=True, kw_only=True)
class StepOptions:
    """The keywords of `train_step`.

    The flags of the same names are in `jaxmp.cli.model`, because there each may also be left to the planner.
    """

    microbatches: int = 1
    shard_optimizer: bool = False
    offload: bool = False
    trainable: object = None  # an NNX filter, or names in the weights' paths
    seed: int = 0
    allow_16_bit: bool = False
    runner: str = "auto"
    frozen: object = None  # a dict of modules


@dataclass(frozen=True)
class OptimizerOptions:
    """The fields of `AdamW`."""

    learning_rate: float = _OPTIMIZER.flag(1e-4, aliases=["--lr"])
    _: KW_ONLY
    warmup: float = _OPTIMIZER.flag(0, "Steps, or below 1, a share of them.")
    decay: str = _OPTIMIZER.flag("constant", aliases=["--lr-decay-style"], choices=DECAYS)
    final_ratio: float = _OPTIMIZER.flag(
        0.0, "Where the decay ends, as a share of the rate.", aliases=["--lr-decay-ratio"]
    )
    weight_decay: float = _OPTIMIZER.flag(0.01)
    clip: float = _OPTIMIZER.flag(
        1.0, "The largest global norm of the gradients. 0 is no limit.", aliases=["--clip-grad"]
    )
    betas: tuple[float, float] = _OPTIMIZER.flag((0.9, 0.999))
    eps: float = _OPTIMIZER.flag(1e-8)
