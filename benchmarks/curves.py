"""The manual's picture of one run on 1 and 8 devices: `python -m benchmarks.curves`.

A small GLM with dropout learns the bytes of the licence. Neither its 12 heads nor its 259 rows divide by 8.
"""

import argparse
from pathlib import Path

import jax
import numpy as np
from matplotlib.figure import Figure

import jaxmp
from jaxmp.cli.devices import offer_cpu_devices

ROOT = Path(__file__).parent.parent
CONFIG = jaxmp.models.GLMConfig(vocab_size=259, hidden_size=96, num_layers=2, num_heads=12, max_positions=65)
RUNS = {"model=8": (1, 8, False), "data=2,model=4 with FSDP": (2, 4, True)}


def curve(data: int, model: int, fsdp: bool) -> np.ndarray:
    text = np.frombuffer(" ".join((ROOT / "LICENSE").read_text().split()).encode(), np.uint8).astype(np.int32)
    rows = np.lib.stride_tricks.sliding_window_view(text, 65)[::7]
    trainer = jaxmp.Trainer(
        jaxmp.init(CONFIG.build, mesh=jaxmp.make_mesh(data, model), fsdp=fsdp),
        {"input_ids": rows[:, :-1], "labels": rows[:, 1:]},
        steps=200,
        optimizer=jaxmp.AdamW(1e-3, warmup=10),
        log_interval=1,
        progress=False,
    )
    trainer.fit()
    return np.array([row["loss"] for row in trainer.history])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--out", default=ROOT / "docs" / "curves.png")
    out = parser.parse_args().out
    jax.config.update("jax_platforms", "cpu")
    offer_cpu_devices(8)
    figure = Figure((9, 3.2), layout="constrained")
    losses, gaps = figure.subplots(1, 2)
    steps, alone = np.arange(1, 201), curve(1, 1, False)
    losses.plot(steps, alone, color="0.75", linewidth=5, label="one device")
    for (title, run), style in zip(RUNS.items(), ("C0-", "C1:"), strict=True):
        found = curve(*run)
        losses.plot(steps, found, style, linewidth=1.3, label=title)
        gaps.plot(steps, np.abs(found - alone), style[:2] + ".", markersize=4)
        print(f"{title}: the largest difference is {np.abs(found - alone).max():.1e}")
    losses.set(title="Loss, with dropout", xlabel="step")
    losses.legend(frameon=False)
    gaps.set(title="Difference from one device", xlabel="step")
    figure.savefig(out, dpi=110)


if __name__ == "__main__":
    main()
