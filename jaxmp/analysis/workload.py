"""A job to plan: its real program, traced for a model that has shapes in place of weights."""

import functools
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from typing import Any

import jax
import numpy as np
import optax
from flax import nnx
from jax.sharding import Mesh

from jaxmp.analysis.options import Options
from jaxmp.analysis.stand_in import stand_in
from jaxmp.decoding.decoder import Decoder
from jaxmp.decoding.whole import lower_whole
from jaxmp.dtypes import stored_dtype
from jaxmp.nn.building import blueprint
from jaxmp.nn.linear import Linear
from jaxmp.nn.lora import add_lora
from jaxmp.nn.quantizing import quantize_shapes
from jaxmp.nn.setup import Setup, change_setup, placement_of, set_setup, setup_of
from jaxmp.nn.stack import stages_of
from jaxmp.options.decoding import DecodingOptions
from jaxmp.sharding.rules import RuleChanges
from jaxmp.sharding.storage import as_stored, storage_of
from jaxmp.sharding.tracing import abstract_array
from jaxmp.training.arranging import wants_mask_facts, with_mask_facts
from jaxmp.training.batch import check_batch
from jaxmp.training.frozen import Frozen
from jaxmp.training.loss import lm_loss
from jaxmp.training.memory_estimate import estimate_unrolled_bytes
from jaxmp.training.optimizer import AdamW
from jaxmp.training.program import Program
from jaxmp.training.result import LossFn
from jaxmp.training.trainable import choose_trainable, names_in, split_model
from jaxmp.training.weight_copies import CopyPlan
from jaxmp.types import PyTree

Build = Callable[[nnx.Rngs], nnx.Module]


def default_optimizer() -> optax.GradientTransformation:
    """What `jaxmp train` uses. The length of the schedule does not change the program's size."""
    return AdamW().build(1)


@dataclass(eq=False)
class Workload:
    """Training on `batch`; or with `generation`, which holds options of `generate`, continuing it."""

    build: Build
    batch: PyTree
    loss_fn: LossFn = lm_loss
    optimizer: optax.GradientTransformation = field(default_factory=default_optimizer)
    trainable: nnx.filterlib.Filter = None
    lora: Mapping[str, Any] = field(default_factory=dict)  # the options of `add_lora`, but the rank
    rules: RuleChanges = None
    generation: Mapping[str, Any] | None = None
    frozen: Mapping[str, Build] = field(default_factory=dict)  # further modules that `loss_fn` takes

    def __post_init__(self) -> None:
        self._blueprint = functools.cache(self._make_blueprint)
        self._frozen_blueprint = functools.cache(lambda name, *types: self._shapes_of(self.frozen[name], *types))

    @classmethod
    def language_modelling(cls, build: Build, rows: int, length: int) -> "Workload":
        """AdamW on `rows` x `length` tokens, all of which have labels."""
        ids = np.zeros((rows, length), np.int32)
        return cls(build, {"input_ids": ids, "labels": ids})

    @functools.cached_property
    def rows(self) -> int:
        return max(x.shape[0] for x in jax.tree.leaves(self.batch) if x.ndim)

    @functools.cached_property
    def tokens(self) -> int:
        """In the whole batch, going by its largest array."""
        return max(x.size for x in jax.tree.leaves(self.batch))

    @property
    def new_tokens(self) -> int:
        """How many tokens it generates for each row. In training, none."""
        return 0 if self.generation is None else self.generation["max_new_tokens"]

    @property
    def takes_lora(self) -> bool:
        """Whether the model has the layers that `add_lora` adapts by default."""
        modules = nnx.iter_modules(self.model(Options()))
        return any(isinstance(module, Linear) and path[-1:] == ("query",) for path, module in modules)

    def flags(self, options: Options) -> str:
        """As `jaxmp train` takes them."""
        trainable = [f"--trainable {name}" for name in names_in(self.trainable)]
        return " ".join([options.flags(), *trainable])

    def check(self) -> None:
        """Raise on what would fail in a real run, such as a length past the model's positions."""
        model = self.model(Options())
        if self.generation is None:
            check_batch(model, self.loss_fn, self.batch)
        else:
            self.decoder(model).read(self.batch)

    def param_dtype(self, options: Options) -> np.dtype:
        frozen = self.generation is not None or options.lora_rank is not None or options.quantize is not None
        return stored_dtype(options.param_dtype, options.dtype, frozen=frozen)

    def model(self, options: Options, mesh: Mesh | None = None) -> nnx.Module:
        """A fresh copy of the model, without weights. Without `mesh`, it is on an abstract mesh."""
        graphdef, shapes = self._blueprint(
            options.lora_rank, self.param_dtype(options), options.dtype, options.quantize
        )
        model = nnx.merge(graphdef, shapes, copy=True)
        set_setup(model, options.setup(mesh, self.rules))
        return model

    def others(self, options: Options, mesh: Mesh | None = None) -> dict[str, nnx.Module]:
        """Fresh copies of the frozen modules. They are stored as the model is, and run with its options."""
        modules = {}
        for name in self.frozen:
            graphdef, shapes = self._frozen_blueprint(name, self.param_dtype(options), options.dtype, options.quantize)
            modules[name] = nnx.merge(graphdef, shapes, copy=True)
            set_setup(modules[name], options.setup(mesh, self.rules))
        return modules

    def lower(self, options: Options, mesh: Mesh) -> jax.stages.Lowered:
        """One training step, or one whole call of `generate`."""
        model = self.model(options, mesh)
        change_setup(model, _with_stand_in)
        if self.generation is not None:
            decoder = self.decoder(model)
            placement = placement_of(model)
            weights = as_stored(decoder.weights, placement)
            weights = jax.tree.map(abstract_array, weights, storage_of(weights, placement))
            return lower_whole(decoder, decoder.read(self.batch), weights)

        program, state = self._training_program(options, model)
        batch = self.batch
        if wants_mask_facts(model, self.loss_fn, training=True):
            batch = with_mask_facts(batch)
        others = self.others(options, mesh)
        for module in others.values():
            change_setup(module, _with_stand_in)
        return program.trace(*state, batch, others).lower()

    def estimate_unrolled_bytes(self, options: Options, mesh: Mesh) -> int:
        """The estimate from which `train_step` decides whether to compile the unrolled step."""
        model = self.model(options, mesh)
        program, (params, frozen, _) = self._training_program(options, model)
        weights = as_stored((params, frozen), placement_of(model))
        weights = jax.tree.map(abstract_array, weights, storage_of(weights, placement_of(model)))
        optimizer_state = program.state_shapes(weights[0])
        optimizer_state = jax.tree.map(abstract_array, optimizer_state, program.optimizer_storage(optimizer_state))
        state = weights, optimizer_state, Frozen.abstract(self.others(options, mesh))
        return estimate_unrolled_bytes(model, program, params, state, self.batch)

    def _make_blueprint(
        self, lora_rank: int | None, param_dtype: np.dtype, dtype: str, quantize: str | None
    ) -> tuple[nnx.GraphDef[nnx.Module], nnx.State]:
        def build(rngs: nnx.Rngs) -> nnx.Module:
            model = self.build(rngs)
            return model if lora_rank is None else add_lora(model, lora_rank, **self.lora)

        return self._shapes_of(build, param_dtype, dtype, quantize)

    def _shapes_of(
        self, build: Build, param_dtype: np.dtype, dtype: str, quantize: str | None
    ) -> tuple[nnx.GraphDef[nnx.Module], nnx.State]:
        setup = Options(dtype=dtype).setup(rules=self.rules).on_mesh(None)
        model = blueprint(build, setup, param_dtype)
        if quantize is not None:
            quantize_shapes(model, quantize)
        return nnx.split(model)

    def _training_program(
        self, options: Options, model: nnx.Module
    ) -> tuple[Program, tuple[nnx.State, nnx.State, nnx.State]]:
        """The step, and the model's trainable weights, frozen weights and other state."""
        trainable = choose_trainable(model, self.trainable, allow_16_bit=False)
        graphdef, params, frozen, rest = split_model(model, trainable)
        program = Program(
            graphdef,
            setup_of(model),
            self.optimizer,
            self.loss_fn,
            microbatches=options.microbatches,
            shard_optimizer=options.shard_optimizer,
            offload=options.offload,
            unrolled=options.runner == "unrolled",
            stages=stages_of(model),
            copy_plan=CopyPlan.from_model(model, self.loss_fn),
        )
        return program, (params, frozen, rest)

    def decoder(self, model: nnx.Module) -> Decoder:
        return Decoder(model, DecodingOptions(**(self.generation or {})))


def _with_stand_in(setup: Setup) -> Setup:
    return replace(setup, execution=replace(setup.execution, attention_kernel=stand_in))
