import csv
import io
import json
import re
import shutil
import sys

import numpy as np
import pytest
from flax import nnx

import jaxmp
from jaxmp import JaxmpError
from jaxmp.cli.main import main
from jaxmp.data.series import Series, read_series
from jaxmp.models import BertConfig, GPT2Config
from jaxmp.tasks import Forecast
from jaxmp.tasks.forecast.output import Prediction
from jaxmp.tasks.forecast.prompts import forecast_inputs, prompt_texts
from jaxmp.tasks.forecast.splits import split_rows
from tests.helpers import (
    REFERENCE,
    SMALL_FORECAST,
    TINY_GLM,
    TINY_T5,
    assert_close,
    examples_of,
    expected,
    mesh,
    read_json,
    run,
    share,
    tiny,
    word_pieces,
    write_series,
)

CASE = REFERENCE / "time-llm"
RELEASED = REFERENCE.parent / "formats" / "v1"
HYPER, WANTED = read_json(CASE / "case.json")["hyper_parameters"], expected("time-llm")
SERIES = WANTED["series"].transpose(0, 2, 1).reshape(6, 100)
REAL = np.arange(271) < WANTED["prompt_lengths"][:, None]


def upstreams(shape, **changes):
    model = jaxmp.load(CASE / "backbone", mesh=mesh(shape))
    sizes = {"input_length": 100, "horizon": 24, "backbone_layers": 2, "patch_width": 12}
    sizes |= {"reprogramming_heads": 3, "reprogramming_width": 20}
    Forecast(
        **sizes, description=HYPER["description"], time_llm_weights=CASE / "time_llm.safetensors", **changes
    ).adapt(model, [], 0)
    return model


def forecast(model, *arguments):
    return np.asarray(nnx.jit(lambda model, *a: model.forecaster(model, *a))(model, *arguments))


@pytest.mark.parametrize("shape", [pytest.param("1x1", marks=pytest.mark.slow), "2x4"])
def test_upstreams_forecasts(shape):
    model = upstreams(shape)
    for name, ids, mask in [
        ("forecast", "prompt_ids", REAL | True),
        ("forecast_left_padded", "prompt_ids_left_padded", REAL | True),
        ("forecast_unpadded", "prompt_ids", REAL),
        ("forecast_unpadded", "prompt_ids_left_padded", REAL[:, ::-1]),
    ]:
        assert_close(forecast(model, SERIES, WANTED[ids], mask).reshape(2, 3, 24).transpose(0, 2, 1), WANTED[name])
    assert share(model.forecaster.mapping.weight[...]) == 1 / int(shape[-1])


def test_the_prompts_are_upstreams_but_for_rounding():
    number = r"-?\d+\.\d+|(?<=[\[ ])\d+(?=[,\]])"
    for ours, theirs in zip(
        prompt_texts(SERIES, 24, HYPER["description"]), read_json(CASE / "case.json")["prompts"], strict=True
    ):
        assert re.sub(number, "#", ours) == re.sub(number, "#", theirs)
        ours, theirs = (np.array(re.findall(number, text), float) for text in (ours, theirs))
        assert_close(ours[:3], theirs[:3], atol=1e-6)
        assert np.array_equal(np.minimum(ours[3:], 100 - ours[3:]), np.minimum(theirs[3:], 100 - theirs[3:]))


def test_a_forecast_depends_on_its_batch_only_if_asked_to():
    for masked in (True, False):
        model = upstreams("1x1", mask_padding=masked)
        inputs = forecast_inputs(model, SERIES, 288)
        shortest = np.argmin(
            [len(model.tokenizer.encode(text)) for text in prompt_texts(SERIES, 24, HYPER["description"])]
        )
        alone = forecast(model, *forecast_inputs(model, SERIES[[shortest] * 6], 288).values())[0]
        gap = np.abs(forecast(model, *inputs.values())[shortest] - alone).max()
        assert gap < 1e-5 if masked else gap > 0.01


def test_splits():
    def splits(name, rows):
        return [
            split_rows(Series(REFERENCE / name, ["a"], np.zeros((rows, 1)), None), split)
            for split in ("train", "val", "test")
        ]

    assert splits("ETTh1.csv", 17420) == [range(8640), range(8640, 11520), range(11520, 14400)]
    assert splits("ETTm2.csv", 69680)[2] == range(46080, 57600)
    assert splits("weather.csv", 1009) == [range(706), range(706, 808), range(808, 1009)]


@pytest.mark.parametrize("kind", [pytest.param(GPT2Config, marks=pytest.mark.slow), BertConfig])
def test_the_scores_and_baselines_cover_every_window_once(kind, tmp_path):
    model, task = tiny(kind(vocab_size=40, hidden_size=16, num_layers=2, num_heads=2)), Forecast(**SMALL_FORECAST)
    model.tokenizer, data = word_pieces(tmp_path), write_series(tmp_path / "a.csv")
    task.adapt(model, [], 0)
    model.forecaster.head.weight[...] *= 0  # so it forecasts each window's mean
    values = read_series(data).values
    values = (values - values[:140].mean(0)) / values[:140].std(0)
    windows = np.lib.stride_tricks.sliding_window_view(values, 30, axis=0)
    training, test = windows[: 140 - 29].reshape(-1, 30), windows[160 - 24 :].reshape(-1, 30)
    training, test = (x - x[:, :24].mean(1, keepdims=True) for x in (training, test))
    guesses = {
        "": 0,
        "repeat_last_": test[:, 23:24],
        "linear_": test[:, :24] @ np.linalg.lstsq(training[:, :24], training[:, 24:], rcond=1e-6)[0],
    }
    wanted = {
        name + error: (np.abs(guess - test[:, 24:]) ** power).mean()
        for name, guess in guesses.items()
        for error, power in (("mse", 2), ("mae", 1))
    }
    assert task.evaluate(model, data, split="test", batch_size=35) == pytest.approx(wanted | {"examples": 70}, rel=1e-4)


@pytest.mark.slow
def test_a_trained_model_forecasts_a_csv_in_its_own_units_and_draws_it(tmp_path):
    data, out = write_series(tmp_path / "a.csv"), tmp_path / "run"
    sizes = [part for name, size in SMALL_FORECAST.items() for part in (f"--{name.replace('_', '-')}", size)]
    job = [
        *("--task", "forecast", "--model", CASE / "backbone", "--data", data, "--out", out, "--steps", 80),
        *("--lr", 0.01),
    ]
    result = json.loads(run(main, "train", *job, *sizes, "--mesh", "model=1", "--json").stdout)
    assert result["mse"] < 0.2 * result["repeat_last_mse"]
    assert all(
        "forecaster" in path
        for path in jaxmp.checkpoint.reader.read_tensors(out / "checkpoints" / "80")
        if "params" in path
    )

    printed = run(main, "forecast", "--model", out, "--data", data, "--plot", tmp_path / "plot.png").stdout
    rows, truth = list(csv.DictReader(io.StringIO(printed))), read_series(write_series(tmp_path / "longer.csv", 206))
    assert [row["date"] for row in rows] == list(map(str, truth.times[200:]))
    errors = np.array([[float(row[name]) for name in truth.names] for row in rows]) - truth.values[200:]
    assert (np.abs(errors).mean(0) < 0.6 * truth.values.std(0)).all()
    assert (tmp_path / "plot.png").read_bytes().startswith(b"\x89PNG")
    drawn = Forecast().predict(jaxmp.load(out), data).plot().axes[1].lines[1].get_ydata()[1:]
    assert_close(drawn, [float(row["price"]) for row in rows], atol=1e-3)
    for command, message in [
        (["forecast", "--horizon", 7, "--data", data], "trained with horizon=6, not 7"),
        (["forecast", "--data", write_series(tmp_path / "short.csv", 9)], "has 9 rows, but the model reads 24"),
        (["eval", "--data", tmp_path / "short.csv", "--mesh", "model=1"], "one window needs 30"),
        (["forecast", "--data", data, "--out", data], "would replace the history"),
    ]:
        assert message in run(main, *command, "--model", out, code=1).output


@pytest.fixture
def released_run(tmp_path, monkeypatch):
    """In the working directory: a small trained run, its backbone and its data."""
    for name in ("forecast", "llama"):
        shutil.copytree(RELEASED / name, tmp_path / name)
    shutil.copy(RELEASED / "series.csv", tmp_path)
    monkeypatch.chdir(tmp_path)
    return ["forecast", "--model", "forecast", "--data", "series.csv"]


def test_without_matplotlib_a_message_takes_the_place_of_the_plot(released_run, tmp_path, monkeypatch):
    drawn = run(main, *released_run, "--plot", "drawn.svg")
    assert "<svg" in (tmp_path / "drawn.svg").read_text() and "pip install" not in drawn.stderr
    assert "Use .png, .svg or .pdf" in run(main, *released_run, "--plot", "a.txt", code=1).output

    for name in [name for name in sys.modules if name.partition(".")[0] == "matplotlib"]:
        monkeypatch.setitem(sys.modules, name, None)  # importing it now fails
    result = run(main, *released_run, "--plot", "next.png")
    assert result.stdout == drawn.stdout
    assert 'pip install ".[plot]"' in result.stderr and "pip install matplotlib" in result.stderr
    assert not (tmp_path / "next.png").exists()
    with pytest.raises(ModuleNotFoundError, match="pip install matplotlib"):
        Forecast().predict(jaxmp.load("forecast"), "series.csv").plot()


def test_a_forecast_scales_with_its_column_and_a_constant_stays(released_run, tmp_path):
    wave = np.sin(np.arange(24))
    (tmp_path / "a.csv").write_text("a,b,c\n" + "".join(f"{x},{100 * x + 5},7\n" for x in wave))
    a, b, c = Forecast().predict(jaxmp.load("forecast"), "a.csv").values.T
    assert_close(b, 100 * a + 5, atol=1e-2)
    assert c.tolist() == [7] * 6


def test_a_file_is_parsed_once_for_the_check_and_both_splits(released_run, tmp_path, monkeypatch):
    parsed = []

    def counted(path, *options):
        parsed.append(path)
        return read_series(path, *options)

    monkeypatch.setattr("jaxmp.tasks.forecast.task.read_series", counted)
    task, data = Forecast(input_length=24, horizon=6), tmp_path / "series.csv"
    task.check_training(data, None, None)
    model = jaxmp.load("forecast")
    assert len(examples_of(task, model, data, "train")) > len(examples_of(task, model, data, "val"))
    assert parsed == [data]


@pytest.mark.parametrize("config", [TINY_GLM, TINY_T5])
def test_glm_and_t5_are_no_backbones(config):
    with pytest.raises(JaxmpError, match="must be a LLaMA, a GPT-2 or a BERT"):
        Forecast().adapt(nnx.eval_shape(lambda: config.build(nnx.Rngs(0))), [], 0)


@pytest.mark.parametrize(
    ("names", "header"),
    [
        (["=1+1", "@a", "-b", "+c", "-1"], ["step", "'=1+1", "'@a", "'-b", "'+c", "-1"]),
        (["step", "a"], ["step.1", "step", "a"]),
        (["a", "a", "a.1", "step.1", "step"], ["step.2", "a", "a.2", "a.1", "step.1", "step"]),
    ],
)
def test_a_columns_name_stays_text_and_no_column_is_lost(names, header, tmp_path):
    values = np.arange(10.0, 10 + len(names))[None]
    prediction = Prediction(values, Series(tmp_path / "a.csv", names, values, None), 1)
    first, second = csv.reader(io.StringIO(prediction.to_csv()))
    assert first == header and list(map(float, second)) == [1, *values[0]] == list(prediction.rows()[0].values())


def test_mistakes(tmp_path):
    data = write_series(tmp_path / "a.csv")
    for task, message in [
        (Forecast(), "not been trained to forecast"),
        (Forecast(time_llm_weights=CASE / "time_llm.safetensors"), "--n-heads of its training"),
        (Forecast(time_llm_weights="unread", reprogramming_width=64), "only 32 wide"),
        (Forecast(time_llm_weights="unread", backbone_layers=4), "has only 3"),
    ]:
        with pytest.raises(JaxmpError, match=message):
            examples_of(task, jaxmp.load(CASE / "backbone"), data)


def test_time_llms_weights_are_never_passed_over(tmp_path):
    data, task = write_series(tmp_path / "a.csv"), Forecast(**SMALL_FORECAST, time_llm_weights="absent.pt")
    model = jaxmp.load(CASE / "backbone")
    for _ in range(2):
        with pytest.raises(FileNotFoundError, match=r"absent\.pt"):
            task.predict(model, data)
    assert model.config.num_layers == 3
    with pytest.raises(JaxmpError, match="forecasts already"):
        task.predict(upstreams("1x1"), data)
