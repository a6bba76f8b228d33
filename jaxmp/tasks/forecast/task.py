"""Forecasting time series with Time-LLM, over a frozen LLaMA, GPT-2 or BERT."""

import dataclasses
import re
from collections.abc import Mapping
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np

from jaxmp.converters.checkpoint import Checkpoint
from jaxmp.converters.time_llm import import_forecaster
from jaxmp.data.examples import Examples, as_examples
from jaxmp.data.hub import Source
from jaxmp.data.series import Series, read_series
from jaxmp.errors import JaxmpError
from jaxmp.models.base import Model
from jaxmp.models.config import Config
from jaxmp.models.forecaster import Forecaster, ForecasterSettings, cut_layers, forecaster_of, has_forecaster
from jaxmp.models.text_format import text_format_of
from jaxmp.nn.adapters import adapters_of, add_adapters
from jaxmp.nn.params import freeze
from jaxmp.nn.provenance import Sources, provenance_of
from jaxmp.paths import local_path
from jaxmp.tasks.base import Scores, Task
from jaxmp.tasks.forecast.examples import Scaling, Windows
from jaxmp.tasks.forecast.options import ForecastOptions
from jaxmp.tasks.forecast.output import Prediction
from jaxmp.tasks.forecast.prompts import forecast_inputs
from jaxmp.tasks.forecast.scores import mean_errors
from jaxmp.tasks.forecast.splits import window_starts
from jaxmp.tasks.reading import ParsedFiles, Reading, need_tokenizer
from jaxmp.training.evaluation import map_batches
from jaxmp.types import Batch

DEFAULT_SETTINGS = ForecasterSettings(
    input_length=96,
    horizon=96,
    patch_length=16,
    stride=8,
    patch_width=16,
    reprogramming_heads=8,
    reprogramming_width=32,
    prototypes=1000,
    forecast_dropout=0.1,
    description="A series of measurements at regular intervals.",
    mask_padding=True,
)
DEFAULT_BACKBONE_LAYERS = 6
_ETT_SETTINGS = dataclasses.replace(
    DEFAULT_SETTINGS,
    description="Loads and the oil temperature of an electricity transformer, measured at regular intervals.",
)
_PLANNED_PROMPT_TOKENS = 256
_WHOLE = "all"  # a file holds every split, and is parsed once for all of them


@dataclass(frozen=True, kw_only=True)
class Forecast(ForecastOptions, Task):
    """Each column of a CSV is forecast on its own. Training gives the model a `forecaster` with these settings.

    input_length, horizon: the steps read and the steps forecast (96 each).
    backbone_layers: how many of the backbone's first layers are kept (6).
    description: a sentence about the data, for the prompt.
    columns: those to use. By default, all but the time.
    allow_gaps: take rows whose times are uneven, such as trading days, as even steps.
    patch_length, stride, patch_width: how the input is cut (16, 8), and the width of a patch's embedding (16).
    reprogramming_heads, reprogramming_width: the heads that attend to the prototypes (8), and their width, which is
        also that of what the output layer reads (32).
    prototypes, forecast_dropout: the number of mixtures of words (1000), and the trained layers' dropout (0.1).
    mask_padding: False attends to the prompts' padding as Time-LLM's own code does, so that batch mates matter.
    time_llm_weights: a checkpoint of that code to start from.
    """

    name = "forecast"
    metrics = {"mse": min, "mae": min}
    predicts = False

    def needed_of(self, found: Checkpoint) -> Checkpoint:
        """The checkpoint without the layers that a new forecaster would cut."""
        if Forecaster.kind in found.adapted.get("adapters", ()) or not text_format_of(found.config).can_be_backbone:
            return found
        count = self._layers_kept(found.config)
        tensors = {path: tensor for path, tensor in found.tensors.items() if not _is_after_layers(path, count)}
        return dataclasses.replace(found, config=found.config.replace(num_layers=count), tensors=tensors)

    def adapt(self, model: Model, sources: list[Path], seed: int) -> None:
        if not text_format_of(model.config).can_be_backbone:
            raise JaxmpError(f"The backbone must be a LLaMA, a GPT-2 or a BERT, not a {type(model).__name__}.")
        need_tokenizer(model)
        weights = None if self.time_llm_weights is None else local_path(self.time_llm_weights)
        if has_forecaster(model):
            if weights is not None and weights not in provenance_of(forecaster_of(model)).sources.others:
                raise JaxmpError(f"This model forecasts already, so it cannot take {weights}. Give its bare backbone.")
            return
        count = self._layers_kept(model.config)
        is_ett = bool(sources) and sources[0].name.startswith("ETT")
        settings = self._settings_over(_ETT_SETTINGS if is_ett else DEFAULT_SETTINGS)
        add_adapters(model, Forecaster, [""], dataclasses.asdict(settings), seed)
        if weights is not None:
            _import_weights(model, weights)
        if count < model.config.num_layers:
            cut_layers(model, count)

    def read(self, sources: list[Path], split: str, reading: Reading) -> Examples:
        self._prepare(reading.model, sources)
        # The validation rows come from the same file as the training rows, and are read next.
        series = self._files.peek(sources, _WHOLE) if split == "train" else self._files.take(sources, _WHOLE)
        return Windows(reading.model, series, split)

    def read_held_out(self, sources: list[Path], reading: Reading) -> Examples | None:
        return self.read(sources, "val", reading)

    def loss(self, model: Model, batch: Batch) -> tuple[jax.Array, int]:
        return jnp.square(_forecast(model, batch) - batch["future"]).sum(), batch["future"].size

    def score(self, model: Model, examples: Windows, batch_size: int) -> Scores:
        return Scores(mean_errors(map_batches(model, _forecast, examples, batch_size), examples))

    def predict(self, model: Model, data: Source, *, batch_size: int = 32) -> Prediction:
        """The steps that follow the last row of the CSV file `data`, in its own units."""
        self._prepare(model, [Path(data)])
        series = self._files.take([local_path(data)], _WHOLE)
        length = forecaster_of(model).config.input_length
        if len(series.values) < length:
            raise JaxmpError(f"{data} has {len(series.values)} rows, but the model reads {length}. Give more history.")
        recent = series.values[-length:]
        scaling = Scaling.of(recent)
        past = scaling.standardise(recent)
        examples = as_examples(forecast_inputs(model, np.ascontiguousarray(past.T)))
        forecast = np.concatenate(list(map_batches(model, _forecast, examples, batch_size))).T
        deviation = np.where(np.ptp(past, axis=0) > 0, scaling.deviation, 0)  # a constant column stays constant
        return Prediction(forecast * deviation + scaling.mean, series, length)

    def check(self, splits: Mapping[str, list[Path]]) -> None:
        """The split "history" is one to forecast from, and needs no window."""
        settings = self._settings_over(DEFAULT_SETTINGS)
        for split, sources in splits.items():
            series = self._files.peek(sources, _WHOLE)
            if split == "history":
                continue
            # Without evaluation data of its own, a run is evaluated on the training file's validation rows.
            evaluated = "val" if set(splits) == {"train"} else split
            for part in ("train", evaluated):
                window_starts(series, part, settings.input_length, settings.horizon)

    def longest_example(self, config: Config) -> tuple[int, int]:
        settings = self._settings_over(DEFAULT_SETTINGS)
        return _PLANNED_PROMPT_TOKENS + settings.input_length // settings.stride, 1

    @cached_property
    def _files(self) -> ParsedFiles[Series]:
        return ParsedFiles(self._parse)

    def _parse(self, sources: list[Path], split: str) -> Series:
        if len(sources) != 1 or sources[0].is_dir():
            raise JaxmpError("forecast takes one CSV file, which it splits by time. Name that file.")
        return read_series(sources[0], self.columns, self.allow_gaps)

    def _settings_over(self, base: ForecasterSettings) -> ForecasterSettings:
        """`base`, with this task's value for each setting that is not None here."""
        own = {field.name: getattr(self, field.name) for field in dataclasses.fields(base)}
        return dataclasses.replace(base, **{name: value for name, value in own.items() if value is not None})

    def _layers_kept(self, config: Config) -> int:
        if self.backbone_layers is None:
            return min(DEFAULT_BACKBONE_LAYERS, config.num_layers)
        if self.backbone_layers > config.num_layers:
            raise JaxmpError(
                f"backbone_layers is {self.backbone_layers}, but the backbone has only {config.num_layers}."
            )
        return self.backbone_layers

    def _prepare(self, model: Model, sources: list[Path]) -> None:
        """Load any weights of Time-LLM's own, and check that the model forecasts with this task's settings."""
        if self.time_llm_weights is not None:
            self.adapt(model, sources, seed=0)
        trained = dataclasses.asdict(forecaster_of(model).config) | {"backbone_layers": model.config.num_layers}
        for name, value in trained.items():
            wanted = getattr(self, name)
            if wanted is not None and wanted != value:
                raise JaxmpError(f"The model was trained with {name}={value!r}, not {wanted!r}. Leave the option out.")


def _is_after_layers(path: str, count: int) -> bool:
    """Whether the checkpoint path is in a layer after the first `count`."""
    layer = re.match(r"\w+\.layers\.(\d+)\.", path)
    return layer is not None and int(layer[1]) >= count


def _import_weights(model: Model, file: Path) -> None:
    forecaster = forecaster_of(model)
    try:
        import_forecaster(forecaster, file)
    except Exception:
        # Take the forecaster off again, or a second try would forecast with its random weights.
        delattr(model, Forecaster.kind)
        if not adapters_of(model):
            freeze(model, False)
        raise
    provenance_of(forecaster).sources = Sources(others=(file,))


def _forecast(model: Model, batch: Batch) -> jax.Array:
    return forecaster_of(model)(model, batch["series"], batch["prompt_ids"], batch["prompt_mask"])
