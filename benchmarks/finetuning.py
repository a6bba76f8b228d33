"""The races `trl` and `dpo` of `benchmarks.speed`: fine-tuning on real pairs of texts, beside TRL's trainers.

Every contestant trains on the same ids, with the same examples in each step, so their losses must agree. jaxmp
compiles a program for each shape of batch, so there are two figures. The steady rate is over the steps in which
jaxmp compiled nothing, for all contestants alike. The whole time has every step, and the trainer's own set-up.
"""

import dataclasses
import statistics
import sys
from pathlib import Path

from benchmarks.contestants import Result
from benchmarks.harness import Clock, print_table
from benchmarks.jobs import FineTuning, Settings
from benchmarks.worker import call

OURS = "jaxmp"
# The races, with their fields of `FineTuning`. An example of DPO has two rows.
RACES: dict[str, Settings] = {"trl": {}, "dpo": {"dpo": True, "batch": 4, "learning_rate": 1e-6}}
_HEADER = [
    *("Contestant", "Steady examples/s", "Ratio", "Whole time", "Ratio", "Compilations"),
    *("Peak memory", "First and last loss", "Largest gap in loss"),
]


def trl_peers(batch: int) -> dict[str, Settings]:
    """Changes to TRL's config. Ratios are to the first.

    On a CPU, one example at a time is TRL's fastest way to run the same steps: nothing is padded, and attention
    needs no mask. Its fused AdamW and its chunked loss are on by default. `packing` and grouping by length change
    which examples a step holds.
    """
    return {"TRL": {}, "TRL, tuned": {"gradient_accumulation_steps": batch}}


def training_file(path: Path) -> Path:
    """A whole folder would bring its validation split, and so an evaluation."""
    file = path / "train.source" if path.is_dir() else path
    if not file.is_file():
        raise FileNotFoundError(f"{file} does not exist. --data takes a folder with train.source and train.target.")
    return file.absolute()


def run_race(
    job: FineTuning, peers: dict[str, Settings], rounds: int, clock: Clock, scratch: Path
) -> dict[str, list[Result]]:
    """Print the race's table, and return each contestant's results, by round."""
    job = dataclasses.replace(job, examples=str(scratch / "examples.json"))
    counts = call("our_trainer:write_examples", job, limit=clock.allowance())
    if "skipped" in counts:
        print(f"\nFine-tuning: no examples ({counts['skipped']})")
        return {OURS: [counts]}

    entries = {name: ("trl_trainer:train", dataclasses.replace(job, settings=each)) for name, each in peers.items()}
    entries[OURS] = "our_trainer:train", job
    results: dict[str, list[Result]] = {name: [] for name in entries}
    for _ in range(rounds):
        for name, (function, own_job) in entries.items():
            results[name].append(call(function, own_job, limit=clock.allowance()))
            print("Fine-tuning", name, results[name][-1], file=sys.stderr, flush=True)

    steady = steady_steps(results[OURS], job.steps)
    base = next(iter(results.values()))
    print(
        f"\n{'DPO' if job.dpo else 'Fine-tuning'}: {job.model}, float32, {job.steps} steps of {job.batch} examples, "
        f"with {counts['tokens']:,} tokens of which {counts['labelled']:,} are labelled. "
        f"{len(steady)} of the steps are steady.\n"
    )
    print_table(_HEADER, [[name, *row_of(each, base, steady, job.batch)] for name, each in results.items()])
    if not steady:
        print("\nEvery step compiled a program. For a steady rate, raise --steps.")
    return results


def steady_steps(ours: list[Result], steps: int) -> list[int]:
    """The steps, from 0, in which jaxmp compiled nothing in any round. The first has each trainer's set-up."""
    compilations = [result["compilations"] for result in ours if "skipped" not in result]
    return [step for step in range(1, steps) if not any(counts[step] for counts in compilations)]


def row_of(results: list[Result], base: list[Result], steady: list[int], batch: int) -> list[str]:
    """Medians over the rounds. A ratio compares runs of the same round, and is above 1 if `results` are faster."""
    finished = [result for result in results if "skipped" not in result]
    if not finished:
        return [results[0]["skipped"], *[""] * 7]
    pairs = [(own, peer) for own, peer in zip(results, base, strict=True) if "ends" in own and "ends" in peer]

    def steady_seconds(result: Result) -> float:
        return sum(result["ends"][step] - result["ends"][step - 1] for step in steady)

    rate, steady_ratio = "", ""
    if steady:
        rate = f"{len(steady) * batch / statistics.median(map(steady_seconds, finished)):.3f}"
        steady_ratio = _ratio([steady_seconds(peer) / steady_seconds(own) for own, peer in pairs])
    gaps = [abs(a - b) for own, peer in pairs for a, b in zip(own["losses"], peer["losses"], strict=True)]
    losses, compilations = finished[0]["losses"], finished[0].get("compilations")
    return [
        rate,
        steady_ratio,
        f"{statistics.median(result['ends'][-1] for result in finished):.1f} s",
        _ratio([peer["ends"][-1] / own["ends"][-1] for own, peer in pairs]),
        f"{sum(compilations)}, in {sum(map(bool, compilations))} of the steps" if compilations else "",
        f"{statistics.median(result['memory'] for result in finished) / 1e9:.2f} GB",
        f"{losses[0]:.4f}, {losses[-1]:.4f}",
        f"{max(gaps):.1e}" if gaps else "",
    ]


def _ratio(ratios: list[float]) -> str:
    if not ratios:
        return ""
    spread = f" ({min(ratios):.2f} to {max(ratios):.2f})" if len(set(ratios)) > 1 else ""
    return f"{statistics.median(ratios):.2f}x{spread}"
