"""What `plan` returns."""

from dataclasses import dataclass, field
from typing import Any

from rich.console import RenderableType

from jaxmp.analysis.collectives import Collective
from jaxmp.analysis.options import Options
from jaxmp.analysis.render import Report, Table, command_line, paragraph, size
from jaxmp.analysis.sparsity import idle_expert_axis
from jaxmp.analysis.target import Target
from jaxmp.analysis.workload import Workload

_LISTED_COLLECTIVES = 12
_COMPILER_NOTES = {
    "gpu": "Compiled by XLA's GPU compiler, for a description of the card. Nothing was run.",
    "cpu": (
        "Compiled for CPU devices, whose compiler widens 16-bit values and chooses other collectives, so activations "
        'and bytes are rough. For XLA\'s GPU compiler, which needs no GPU, install the extra "plan".'
    ),
}
_RUNNER_NOTES = {
    "scanned": "The layers are scanned.",
    "unrolled": "The layers are unrolled, for speed. With less memory free they would be scanned.",
}


@dataclass(frozen=True)
class Sparse:
    """What a sparse model's program costs a device under an even load, beside what it must."""

    parameters: int
    active_parameters: int  # that one token uses
    flops: int | None  # of the compiled matrix products, in training
    active_flops: int | None  # of the products with the active parameters, with nothing recomputed
    bytes_sent: int
    least_bytes_sent: int  # on paper, with the same mesh and options


@dataclass(frozen=True)
class Choice:
    """One set of options, compiled. `memory` adds up to `bytes_per_device`."""

    flags: str
    options: dict[str, Any]
    fits: bool
    bytes_per_device: int
    memory: dict[str, int]
    host_bytes_per_device: int
    estimated_seconds: float
    collectives: list[Collective]
    attention: str
    runner: str | None = field(default=None, kw_only=True)  # of a training step: "scanned" or "unrolled"
    sparse: Sparse | None = field(default=None, kw_only=True)
    bubble: float = field(default=0, kw_only=True)  # the share of the layers' time in which a stage has no work
    # What a device sends.
    bytes_within_nodes: int = field(default=0, kw_only=True)
    bytes_between_nodes: int = field(default=0, kw_only=True)


@dataclass(frozen=True)
class Remedy:
    """Something that would fit. Unless `compiled`, its bytes are an estimate."""

    change: str
    flags: str
    bytes_per_device: int
    compiled: bool


@dataclass(frozen=True, repr=False)
class Plan(Choice, Report):
    """The given choice, or the best one; if none fits, the nearest. `choices` holds it and the runners-up."""

    job: str  # "training" or "generation"
    gpus: str
    usable_bytes: int
    compiler: str  # "gpu" or "cpu"
    considered: int | None  # how many combinations the search ranked; None if the options were given
    choices: list[Choice]
    remedies: list[Remedy]
    notes: list[str]
    command: str | None = field(default=None, kw_only=True)  # that trains so, if the model has a name

    __repr__ = Report.__repr__  # in place of the one that `Choice` has as a dataclass

    @classmethod
    def of(
        cls, work: Workload, target: Target, choices: list[Choice], remedies: list[Remedy], considered: int | None
    ) -> "Plan":
        best = choices[0]
        options = Options(**best.options)
        used = options.devices
        notes = idle_expert_axis(work.model(options))
        if not target.gpu.kind:
            notes.append("This card is known only by its memory. Its speeds are an A100's on PCIe, unless given.")
        return cls(
            **vars(best),
            job="training" if work.generation is None else "generation",
            gpus=str(target) if used == target.count else f"{used} of {target}",
            usable_bytes=target.usable,
            compiler=target.compiler,
            considered=considered,
            choices=choices,
            remedies=remedies,
            notes=notes,
        )

    def blocks(self) -> list[RenderableType]:
        blocks = [paragraph(self._verdict(), "good" if self.fits else "bad"), command_line(self.command or self.flags)]
        if self.remedies:
            blocks.append(self._remedy_table())
        elif not self.fits:
            blocks.append(paragraph(self._advice()))
        if len(self.choices) > 1:
            blocks.append(self._choice_table())
        blocks.append(self._memory_table())
        if self.sparse is not None:
            blocks += _sparse_blocks(self.sparse)
        if self.collectives:
            blocks += [self._collective_table(), paragraph(self._links())]
        blocks.append(paragraph(self._remarks()))
        return blocks

    def _verdict(self) -> str:
        if self.fits:
            verdict = "FITS"
        elif self.considered is None:
            verdict = "DOES NOT FIT"
        else:
            verdict = "NOTHING FITS. The nearest"
        unit = "a step" if self.job == "training" else "a batch"
        return (
            f"{verdict}: {self.job} on {self.gpus} takes {size(self.bytes_per_device)} of each device's usable "
            f"{size(self.usable_bytes)}, and about {self.estimated_seconds:.2g} s {unit} (an estimate)."
        )

    def _advice(self) -> str:
        if self.considered is None:
            return "Leave out the mesh to search for options that fit."
        return "Lower the batch size or the length."

    def _remedy_table(self) -> Table:
        table = Table("What would fit", "A device", "Flags", numeric=["A device"])
        for remedy in self.remedies:
            needed = size(remedy.bytes_per_device)
            table.add_row(remedy.change, needed if remedy.compiled else f"{needed} (estimate)", remedy.flags)
        return table

    def _choice_table(self) -> Table:
        numbers = "A device", "Estimate"
        table = Table(*numbers, f"The best of {self.considered:,} combinations", numeric=numbers)
        for choice in self.choices:
            table.add_row(size(choice.bytes_per_device), f"{choice.estimated_seconds:.2g} s", choice.flags)
        return table

    def _memory_table(self) -> Table:
        table = Table("Memory", "A device", numeric=["A device"])
        for name, count in self.memory.items():
            table.add_row(name.replace("optimizer", "optimiser"), size(count))
        if self.host_bytes_per_device:
            table.add_row("optimiser, on the host", size(self.host_bytes_per_device))
        return table

    def _collective_table(self) -> Table:
        numbers = "Times", "A device sends"
        table = Table("Collective", "Over", "Result", *numbers, numeric=numbers)
        for each in self.collectives[:_LISTED_COLLECTIVES]:
            table.add_row(each.kind, each.axis, str(each), *_totals([each]))
        unlisted = self.collectives[_LISTED_COLLECTIVES:]
        if unlisted:
            table.add_row(f"{len(unlisted)} smaller ones", "", "", *_totals(unlisted))
        table.add_row("all", "", "", *_totals(self.collectives))
        return table

    def _links(self) -> str:
        within, between = size(self.bytes_within_nodes), size(self.bytes_between_nodes)
        text = f"A device sends {within} within its node, and {between} to other nodes."
        if self.bubble:
            text += f" The pipeline's bubble is {self.bubble:.0%} of the layers' time."
        return text

    def _remarks(self) -> str:
        remarks = [_COMPILER_NOTES[self.compiler]]
        if self.runner is not None:
            remarks.append(_RUNNER_NOTES[self.runner])
        if self.attention:
            remarks.append(self.attention)
        return " ".join(remarks + self.notes)


def _sparse_blocks(sparse: Sparse) -> list[RenderableType]:
    summary = paragraph(f"A token uses {sparse.active_parameters:,} of the {sparse.parameters:,} parameters.")
    numbers = "Compiled", "Least on paper", "Ratio"
    table = Table("A device, under an even load", *numbers, numeric=numbers)
    if sparse.flops is not None and sparse.active_flops:
        teraflops = [f"{count / 1e12:,.1f} TFLOP" for count in (sparse.flops, sparse.active_flops)]
        table.add_row("matrix products", *teraflops, f"{sparse.flops / sparse.active_flops:.2f}")
    ratio = f"{sparse.bytes_sent / sparse.least_bytes_sent:.2f}" if sparse.least_bytes_sent else ""
    table.add_row("sent", size(sparse.bytes_sent), size(sparse.least_bytes_sent), ratio)
    return [summary, table]


def _totals(collectives: list[Collective]) -> tuple[str, str]:
    """How often they run, and what a device sends in them."""
    times = sum(each.count for each in collectives)
    sent = sum(each.bytes for each in collectives)
    return f"{times:,}", size(sent)
