"""`train_step`: one compiled program that updates a model in place."""

import dataclasses
import os
from collections.abc import Callable, Mapping, Sequence

import jax
import numpy as np
import optax
from flax import nnx

from jaxmp.checkpoint.fetching import fetched
from jaxmp.checkpoint.model import prepare_save
from jaxmp.checkpoint.runs import naming_a_whole_checkpoint, pick_checkpoint
from jaxmp.errors import JaxmpError, memory_hint, switch, whole_number
from jaxmp.nn.building import shard
from jaxmp.nn.setup import placement_of, setup_of
from jaxmp.nn.stack import stages_of
from jaxmp.options.training import StepOptions
from jaxmp.sharding.compilation_cache import enable_compilation_cache
from jaxmp.sharding.mesh import as_mesh, check_cpu_threads
from jaxmp.sharding.padded import weights_in
from jaxmp.sharding.seeds import seed_key
from jaxmp.sharding.storage import store
from jaxmp.sharding.transfers import put
from jaxmp.training.arranging import wants_mask_facts, with_mask_facts
from jaxmp.training.batch import check_batch, check_microbatches, microbatches_of, place_batch, to_arrays
from jaxmp.training.frozen import FrozenModules, checked_frozen
from jaxmp.training.loss import lm_loss
from jaxmp.training.program import Arguments, Metrics, Program
from jaxmp.training.restoring import Counters, SavedStep
from jaxmp.training.result import LossFn
from jaxmp.training.runner import JittedSteps, check_runner
from jaxmp.training.scaling import LossScale
from jaxmp.training.skips import MOST_IN_FLIGHT, SkipCounter
from jaxmp.training.state_cache import StateCache
from jaxmp.training.trainable import choose_trainable, split_model
from jaxmp.training.traps import warn_of_wrapped_models
from jaxmp.training.weight_copies import CopyPlan, StepFunction
from jaxmp.types import PyTree


class TrainStep:
    """Call it with a batch to take one step. It holds the optimiser state, the step count and the seed."""

    def __init__(
        self, model: nnx.Module, program: Program, trainable: nnx.filterlib.Filter, options: StepOptions
    ) -> None:
        self.model = model
        self.count = 0
        self.seed = options.seed
        self.loss_fn = program.loss_fn
        self.trainable = trainable
        self.others = FrozenModules(checked_frozen(options.frozen, program.loss_fn))
        params = split_model(model, trainable).params
        self.others.follow(model, params)
        warn_of_wrapped_models(model, params, by_default=options.trainable is None)
        self.optimizer_state = program.first_state(params)

        self._program = program
        self._runner = options.runner
        self._param_shapes = _shapes(params)
        self._scale = LossScale()
        self._skips = SkipCounter()
        # `_follow_model` makes these at first use, and again if the model changes.
        self._cache: StateCache | None = None
        self._jitted: JittedSteps | None = None
        self._wants_mask_facts = False

    @memory_hint()
    def __call__(self, batch: PyTree) -> Metrics:
        """Take a step, with dropout on, and return without waiting for it.

        The metrics are `loss` (the mean), `weight`, `grad_norm`, in float16 `loss_scale`, and `skipped`: whether
        the loss or a gradient was not finite, in which case nothing changed. A sparse model adds `expert_load`
        [layers, experts], each expert's share of its layer's tokens, and if it is on, the loss's `balance_loss`.
        Each metric of the loss function's own is there as its sum over its weight.
        """
        batch = to_arrays(batch)
        may_hide_bad_id = check_batch(self.model, self.loss_fn, batch)
        return self._take(self._placed(batch), batch if may_hide_bad_id else None)

    @property
    def skipped(self) -> int:
        """How many steps were skipped. It waits for those in flight."""
        self._skips.wait()
        return self._skips.total

    def lower(self, batch: PyTree) -> jax.stages.Lowered:
        """The step's program for batches like `batch`. `.compile()` gives its memory, cost and text."""
        arguments = self._arguments(self._placed(to_arrays(batch)))
        return self._function(arguments).lower(*arguments)

    def save(self, folder: str | os.PathLike[str], overwrite: bool = False, *, adapter_only: bool = False) -> None:
        """As `jaxmp.save`, with the optimiser state, the step count and the seed. `jaxmp.load` opens it too."""
        write = self._prepare_save(folder, {}, overwrite=overwrite, adapter_only=adapter_only, copy=False)
        write()

    @naming_a_whole_checkpoint()
    def restore(self, folder: str | os.PathLike[str]) -> None:
        """Continue from what `save` wrote, or from a run's latest checkpoint, on the model's present mesh."""
        saved = SavedStep(pick_checkpoint(fetched(folder), "latest"))
        self._follow_model()
        self._cache = None  # it would keep the old weights alive
        self._skips.wait()
        shardings = self._program.optimizer_storage(self.optimizer_state)
        saved.verify(self.model, self.optimizer_state, shardings)

        self.optimizer_state = saved.released(self.optimizer_state)
        saved.load_weights(self.model)
        self.optimizer_state = saved.load_optimizer_state(self.optimizer_state, shardings)
        counters = saved.counters
        self.count = counters["step"]
        self.seed = counters["seed"]
        self._skips.total = counters["skipped"]
        self._scale = LossScale(np.float32(counters["loss_scale"]), np.int32(counters["steps_at_this_scale"]))

    # The training loop calls the next three methods. They are not for users.

    def _prepare_save(
        self,
        folder: str | os.PathLike[str],
        facts: Mapping[str, object],
        *,
        overwrite: bool,
        adapter_only: bool,
        copy: bool,
        wait: bool = True,
    ) -> Callable[[], None]:
        counters = Counters(
            step=self.count,
            seed=int(self.seed),
            skipped=self.skipped,
            loss_scale=float(self._scale.value),
            steps_at_this_scale=int(self._scale.steady_steps),
        )
        return prepare_save(
            self.model,
            folder,
            overwrite=overwrite,
            adapter_only=adapter_only,
            optimizer_state=self.optimizer_state,
            facts={"training": counters, **facts},
            copy=copy,
            wait=wait,
        )

    def _compile(self, batches: Sequence[PyTree], meanwhile: Callable[[], None]) -> None:
        """Compile the step for each of `batches`, which are on the devices, the largest first. See `JittedSteps`."""
        arguments = [self._arguments(batch) for batch in batches]
        assert self._jitted is not None
        self._jitted.compile(arguments, meanwhile)

    def _take(self, batch: PyTree, suspect: PyTree = None) -> Metrics:
        """A step on a checked batch that is on the devices. `suspect` is its host copy, if it might hide a bad id."""
        self._skips.wait(leave=MOST_IN_FLIGHT - 1)
        arguments = self._arguments(batch)
        params, self.optimizer_state, rest, self._scale, metrics = self._function(arguments)(*arguments)
        assert self._cache is not None
        self._cache.write(params, rest)
        if suspect is not None and metrics["skipped"]:
            # A bad id gives NaN in the compiled step. Run eagerly, the same code raises and names it.
            for microbatch in microbatches_of(suspect, self._program.microbatches):
                self.loss_fn(nnx.clone(self.model), microbatch, **self.others.argument.modules())
        self.count += 1
        self._skips.add(self.count, metrics["skipped"])
        return metrics

    def _placed(self, batch: PyTree) -> PyTree:
        self._follow_model()
        if self._wants_mask_facts:
            batch = with_mask_facts(batch)
        return place_batch(batch, self._program.setup.placement)

    def _arguments(self, batch: PyTree) -> Arguments:
        if self._program.microbatches > 1:
            check_microbatches(batch, self._program.microbatches)
        cache = self._follow_model()
        return Arguments(
            params=cache.params,
            optimizer_state=self.optimizer_state,
            frozen=cache.frozen,
            rest=cache.rest,
            scale=self._scale,
            batch=batch,
            seed=seed_key(self.seed),
            step=np.uint32(self.count),
            others=self.others.argument,
        )

    def _function(self, arguments: Arguments) -> StepFunction:
        assert self._jitted is not None
        return self._jitted.for_arguments(arguments)

    def _follow_model(self) -> StateCache:
        """The model's state. If the model has changed or moved, the program and the optimiser state follow it."""
        if self._cache is not None and self._cache.is_current() and self.others.are_current():
            return self._cache
        graphdef, params, frozen, rest = split_model(self.model, self.trainable)
        if _shapes(params) != self._param_shapes:
            raise JaxmpError(
                "The model's parameters changed after train_step was called, so its optimiser state no longer "
                "fits. Call jaxmp.train_step again."
            )
        # An array that the user has replaced may be sharded differently, which would cause a second compilation.
        state = (params, frozen, rest, self._scale)
        params, frozen, rest, self._scale = store(state, setup_of(self.model).placement)
        nnx.update(self.model, params, frozen, rest)
        if self._jitted is None or graphdef != self._program.graphdef:
            self._remake_program(graphdef, params, rest)
        self._cache = StateCache(self.model, self.trainable)
        self.others.follow(self.model, self._cache.params)
        return self._cache

    def _remake_program(self, graphdef: nnx.GraphDef[nnx.Module], params: nnx.State, rest: nnx.State) -> None:
        setup = setup_of(self.model)
        copy_plan = CopyPlan.from_model(self.model, self.loss_fn)
        self._program = dataclasses.replace(
            self._program, graphdef=graphdef, setup=setup, stages=stages_of(self.model), copy_plan=copy_plan
        )
        # FSDP starts many all-gathers at once, and stages have given wrong gradients with one thread a device.
        if setup.placement.fsdp or self._program.stages > 1:
            check_cpu_threads(as_mesh(setup.placement.mesh))
        state = self._program.stored_like_optimizer(self.optimizer_state)
        self.optimizer_state = put(state, self._program.optimizer_storage(state))
        self._wants_mask_facts = wants_mask_facts(self.model, self.loss_fn, training=True)
        self._jitted = JittedSteps(self.model, self._program, self._runner, params, self.optimizer_state, rest)


def train_step(
    model: nnx.Module,
    optimizer: optax.GradientTransformation,
    loss_fn: LossFn | None = None,
    *,
    microbatches: int = 1,
    shard_optimizer: bool = False,
    offload: bool = False,
    trainable: object = None,
    seed: int = 0,
    allow_16_bit: bool = False,
    runner: str = "auto",
    frozen: Mapping[str, nnx.Module] | None = None,
) -> TrainStep:
    """A function that takes one optimiser step on a global batch, and updates `model` in place.

    `loss_fn(model, batch)` returns (summed loss, weight), and defaults to `lm_loss`. A third result may hold metrics,
    as {"accuracy": (correct, count)}. With `frozen={"ref": ref}`, it is called as `loss_fn(model, batch, ref=ref)`.
    Such modules are moved to the model's mesh, run in eval mode, and are never updated.

    `microbatches` cuts the batch and adds up the gradients. On a mesh with stages they fill the pipeline, and 1 lets it
    choose a number.
    `shard_optimizer` splits the optimiser state and the gradients over `data`, and `offload` keeps that state in the
    host's memory. `trainable` is an NNX filter, or names in the weights' paths, as in ["mlp"]; by default, all but
    the weights under an adapter. `seed` decides the dropout masks.

    `runner` is how the layers are compiled: "scanned" (quickly, and in the least memory), "unrolled" (for a faster
    step on GPUs), or "auto", which unrolls on GPUs where that fits.

    Weights stored in 16 bits lose small updates. If some are frozen, the trainable ones become float32; to
    train them all is refused. `allow_16_bit` trains them as they are.
    """
    options = StepOptions(
        microbatches=microbatches,
        shard_optimizer=shard_optimizer,
        offload=offload,
        trainable=trainable,
        seed=seed,
        allow_16_bit=allow_16_bit,
        runner=runner,
        frozen=frozen,
    )
    return make_step(model, optimizer, loss_fn, options)


@memory_hint()
def make_step(
    model: nnx.Module, optimizer: optax.GradientTransformation, loss_fn: LossFn | None, options: StepOptions
) -> TrainStep:
    """The work of `train_step`. The arguments are checked before the model is changed."""
    if not isinstance(model, nnx.Module):
        raise JaxmpError(f"train_step takes an nnx.Module first, not {type(model).__name__}.")
    if not (callable(getattr(optimizer, "init", None)) and callable(getattr(optimizer, "update", None))):
        raise JaxmpError(f"The optimiser must be an Optax one, such as optax.adamw(1e-4), not {optimizer!r}.")
    if loss_fn is not None and not callable(loss_fn):
        raise JaxmpError(f"loss_fn must be a function of (model, batch), not {type(loss_fn).__name__}.")
    checked_frozen(options.frozen, loss_fn)
    seed_key(options.seed)  # raises on a bad seed
    check_runner(options.runner)
    microbatches = whole_number("microbatches", options.microbatches)
    shard_optimizer = switch("shard_optimizer", options.shard_optimizer)
    offload = switch("offload", options.offload)

    enable_compilation_cache()
    trainable = choose_trainable(model, options.trainable, options.allow_16_bit)
    shard(model, placement_of(model).mesh)  # places what the user added, such as a new head
    program = Program(
        nnx.graphdef(model), setup_of(model), optimizer, loss_fn or lm_loss, microbatches, shard_optimizer, offload
    )
    return TrainStep(model, program, trainable, options)


def _shapes(params: nnx.State) -> list[tuple[int, ...]]:
    return [x.shape for x in weights_in(params)]
