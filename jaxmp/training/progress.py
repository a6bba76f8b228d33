"""Speed and memory, and showing them: a bar in a terminal or a notebook, and plain lines in a log file."""

import sys
import time
import warnings
from collections.abc import Callable, Hashable, Sequence
from contextlib import suppress

import psutil

from jaxmp.gpus import gpu_of
from jaxmp.nn.setup import Setup
from jaxmp.training.batch import shapes_of
from jaxmp.training.counts import Counts
from jaxmp.training.flops import StepFlops, rescale_flops
from jaxmp.training.logs import Row
from jaxmp.training.result import RESERVED
from jaxmp.types import PyTree


class Meter:
    """Throughput since `restart`. `count_flops(batch)` is called at most once a shape, and only on a known GPU."""

    def __init__(self, setup: Setup, count_flops: Callable[[PyTree], StepFlops]) -> None:
        mesh = setup.placement.mesh
        assert mesh is not None
        self._devices = mesh.local_devices
        self._count_flops = count_flops
        self._flops_by_shape: dict[Hashable, StepFlops] = {}
        self._peak_flops = 0.0  # a second, over the whole mesh
        gpu = gpu_of(self._devices[0].device_kind)
        if gpu is not None:
            is_16_bit = setup.execution.dtype.itemsize == 2
            self._peak_flops = mesh.size * (gpu.flops_16_bit if is_16_bit else gpu.flops_float32)
        self.restart()

    def restart(self) -> None:
        self._start = time.perf_counter()
        self._examples = 0
        self._tokens = 0
        self._flops = 0

    def prepare(self, batches: Sequence[PyTree]) -> None:
        """Count the FLOPs of a run's shapes. That takes a trace, so only the last is counted, and the rest scaled."""
        if not self._peak_flops:
            return
        counted = self._count_flops(batches[-1])
        for batch in batches:
            self._flops_by_shape[shapes_of(batch)] = rescale_flops(counted, batches[-1], batch)

    def add(self, batch: PyTree, counts: Counts) -> None:
        self._examples += counts.examples
        self._tokens += counts.tokens
        if self._peak_flops:
            shapes = shapes_of(batch)
            if shapes not in self._flops_by_shape:
                self._flops_by_shape[shapes] = self._count_flops(batch)
            self._flops += self._flops_by_shape[shapes].with_labels(counts.labels)

    def read(self) -> dict[str, float]:
        """Call it when the steps have finished."""
        seconds = time.perf_counter() - self._start
        figures = {}
        if self._tokens:
            figures["tokens_per_second"] = round(self._tokens / seconds, 1)
        else:
            figures["examples_per_second"] = round(self._examples / seconds, 1)
        figures["memory_bytes"] = self._memory_bytes()
        if self._peak_flops:
            figures["mfu"] = round(self._flops / seconds / self._peak_flops, 4)
        return figures

    def _memory_bytes(self) -> int:
        """The fullest device's peak, or where devices keep no such figure, the process's size."""
        stats = [device.memory_stats() or {} for device in self._devices]
        peak = max(each.get("peak_bytes_in_use", 0) for each in stats)
        return peak or psutil.Process().memory_info().rss


class Display:
    """It ignores a failure to write: a terminal that has gone must not cost the run."""

    def __init__(self, step: int, steps: int, shown: bool) -> None:
        self._steps = steps
        self._shown = shown
        self._bar = None
        if shown and (sys.stderr.isatty() or _in_notebook()):
            with warnings.catch_warnings():
                warnings.simplefilter("ignore")  # tqdm warns that it falls back to text without ipywidgets
                from tqdm.auto import tqdm
            self._bar = tqdm(total=steps, initial=step, unit="step", dynamic_ncols=True)

    def advance(self) -> None:
        if self._bar is not None:
            with suppress(OSError):
                self._bar.update()

    def show(self, row: Row) -> None:
        """With a bar, only an evaluation gets a line of its own."""
        parts = _scores(row)
        if self._bar is None:
            parts = _status(row) + parts
        else:
            self._bar.set_postfix_str(", ".join(_status(row)), refresh=False)
        if parts:
            self.say(f"step {row['step']}/{self._steps}: {', '.join(parts)}")

    def say(self, text: str) -> None:
        with suppress(OSError):
            if self._bar is not None:
                self._bar.write(text, file=sys.stderr)
            elif self._shown:
                print(text, file=sys.stderr, flush=True)

    def close(self) -> None:
        if self._bar is not None:
            with suppress(OSError):
                self._bar.close()


def _status(row: Row) -> list[str]:
    parts = [f"loss {row['loss']:.4f}"]
    for name, value in row.items():
        if name not in RESERVED and not name.startswith("eval_"):
            parts.append(f"{name} {value:.4g}")
        elif name.endswith("_per_second") and name in RESERVED:
            parts.append(f"{value:,.0f} {name.removesuffix('_per_second')}/s")
    parts.append(f"{row['memory_bytes'] / 2**30:.1f} GiB")
    if "mfu" in row:
        parts.append(f"MFU {row['mfu']:.0%}")
    if row["skipped"]:
        parts.append(f"{row['skipped']} skipped")
    return parts


def _scores(row: Row) -> list[str]:
    names = [name for name in row if name.startswith("eval_") and not name.startswith("eval_truncated")]
    return [f"{name} {row[name]:.5g}" for name in names]


def _in_notebook() -> bool:
    return "IPython" in sys.modules and hasattr(sys.modules["IPython"].get_ipython(), "kernel")
