"""Speed, time to the first result and peak memory, beside the peers: `python -m benchmarks.speed`.

Every contestant runs the same weights and tokens at the same precision. They take turns, each in a fresh process,
and the tables show the medians over the rounds. With --gpus, the races are of full-size LLaMA and GLM, and run by
name. The exit status is 1 if a contestant failed, or if jaxmp has no figure.
"""

import argparse
import dataclasses
import json
import math
import statistics
import sys
import tempfile
from itertools import zip_longest
from pathlib import Path

from benchmarks import finetuning
from benchmarks.contestants import Result
from benchmarks.harness import Clock, describe_machine, jax_version, print_table
from benchmarks.jobs import FineTuning, Job, Race, cpu_races, gpu_races
from benchmarks.worker import FAILED, contest, prepared

TRL_RACES = " and ".join(finetuning.RACES)
Results = dict[str, list[Result]]  # each contestant's, by round


def run_race(race: Race, pythons: list[str], rounds: int, clock: Clock, scratch: Path) -> Results:
    """The first contestant is the peer that the ratios are to."""
    entries = {name: (name, race.job, sys.executable) for name in race.peers}
    for python in pythons:
        for variant, changes in {"": {}, **(race.variants if python == pythons[0] else {})}.items():
            title = ", ".join(filter(None, ["jaxmp", f"JAX {jax_version(python)}", variant]))
            entries[title] = "jaxmp", dataclasses.replace(race.job, **changes), python
    results: Results = {title: [] for title in entries}
    # The further peers go last, so that one that compiles for minutes cannot use up the time of the main pair.
    turns = sorted(entries, key=lambda title: title in race.peers[1:])
    for _ in range(rounds):
        for title in turns:
            name, job, python = entries[title]
            if results[title] and "skipped" in results[title][0]:
                continue
            ready = prepared(name, job, scratch, clock.allowance())
            if isinstance(ready, Job) and ready.cache:
                ready = dataclasses.replace(ready, cache=str(scratch / ready.cache))
                if not results[title]:
                    contest(name, ready, python, clock.allowance())  # fills the cache
            results[title].append(contest(name, ready, python, clock.allowance()) if isinstance(ready, Job) else ready)
            shown = {key: value for key, value in results[title][-1].items() if key != "answer"}
            print(race.title, title, shown, file=sys.stderr, flush=True)
    return results


def row_of(job: Job, results: list[Result], peer: list[Result]) -> list[str]:
    def median(key: str) -> float:
        return statistics.median(result[key] for result in results)

    def ratio(key: str, power: int) -> str:
        ratios = [(a[key] / b[key]) ** power for a, b in zip(results, peer, strict=False) if key in b]
        spread = f" ({min(ratios):.2f} to {max(ratios):.2f})" if len(set(ratios)) > 1 and key == "seconds" else ""
        return f"{statistics.median(ratios):.2f}x{spread}" if ratios else ""

    if not (finished := [result for result in results if "skipped" not in result]):
        return [results[0]["skipped"], *[""] * 5]
    results, answer = finished, finished[0].get("answer")
    if isinstance(answer, list):
        theirs = peer[0].get("answer") or []
        differing = sum(a != b for a, b in zip_longest(answer, theirs))
        answer = f"other ids in {differing} of {len(answer)} rows" if differing else "same ids"
    return [
        f"{job.tokens / median('seconds'):,.1f}",
        ratio("seconds", -1),
        f"{median('first'):.1f} s ({median('first') - median('seconds'):+.1f})" if "first" in results[0] else "",
        *((f"{median('memory') / 1e9:.2f} GB", ratio("memory", 1)) if "memory" in results[0] else ("", "")),
        f"loss {answer:.4f}" if isinstance(answer, float) else answer or "",
    ]


def print_race(race: Race, results: Results) -> None:
    job, base = race.job, next(iter(results.values()))
    size = f"{job.batch} x {job.length}"
    if job.new_tokens:
        size += f" + {job.new_tokens}"
    print(f"\n{race.title}: {job.model} {job.changes or ''}".rstrip() + f", {job.dtype}, {size} tokens\n")
    header = ["Contestant", "Tokens/s", "Ratio", "First call", "Peak memory", "Ratio", "Result"]
    print_table(header, [[name, *row_of(job, each, base)] for name, each in results.items()])
    if race.targets:
        print()
    for peer, target in race.targets.items():
        rounds = zip(own_results(results), results.get(peer, []), strict=False)
        ratios = [theirs["seconds"] / ours["seconds"] for ours, theirs in rounds if "skipped" not in ours | theirs]
        verdict = "not measured"
        if ratios:
            ratio = statistics.median(ratios)
            verdict = f"{'met' if ratio >= target else 'MISSED'}, at {ratio:.2f}x"
        print(f"Target, {target:g}x {peer}: {verdict}")


def own_results(results: Results) -> list[Result]:
    """Of jaxmp at its defaults, which comes before its variants."""
    return next(each for title, each in results.items() if title.startswith("jaxmp"))


def went_wrong(results: Results) -> bool:
    """A peer that is not installed, or that runs out of time, is no failure."""
    failed = any(result.get("skipped") == FAILED for each in results.values() for result in each)
    return failed or "skipped" in own_results(results)[0]


def read_options() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    on_cpu = [*cpu_races(), *finetuning.RACES]
    parser.add_argument("races", nargs="*", help=f"of: {', '.join(on_cpu)}; or {', '.join(gpu_races(8))}")
    parser.add_argument("--gpus", type=int, choices=[1, 2, 4, 8], help="how many to use")
    parser.add_argument("--python", action="append", default=[], help="one more interpreter, with another JAX")
    parser.add_argument("--job", type=json.loads, default={}, help="fields to change, such as '{\"batch\": 1}'")
    parser.add_argument("--without", nargs="+", default=[], metavar="NAME", help="peers or variants to leave out")
    parser.add_argument("--rounds", type=int, help=f"default: 3; 1 for {TRL_RACES}")
    parser.add_argument("--limit", type=float, default=1200, help="seconds for each process")
    parser.add_argument("--total-limit", type=float, default=math.inf, help="seconds for all")
    group = parser.add_argument_group(f"the races {TRL_RACES}")
    group.add_argument("--data", type=Path, help="a folder with train.source and train.target, such as SciTLDR's")
    group.add_argument("--steps", type=int, default=FineTuning.steps, help="default: %(default)s")
    group.add_argument(
        "--trl",
        type=json.loads,
        action="append",
        default=[],
        metavar="JSON",
        help="one more peer, with these settings of TRL, such as '{\"padding_free\": true}'",
    )
    options = parser.parse_args()

    known = list(gpu_races(options.gpus)) if options.gpus else on_cpu
    if unknown := set(options.races) - set(known):
        parser.error(f"no race is called {unknown.pop()}. Choose among {', '.join(known)}.")
    if not options.races and options.gpus:
        parser.error(f"--gpus needs the name of a race: {', '.join(known)}.")
    if not options.races:
        options.races = on_cpu if options.data else list(cpu_races())
    if options.rounds is not None and options.rounds < 1:
        parser.error("--rounds must be at least 1.")

    if finetuning.RACES.keys().isdisjoint(options.races):
        if options.data or options.trl:
            parser.error(f"--data and --trl are for the races {TRL_RACES}, on the CPU. Name one, or leave them out.")
        return options
    if options.data is None:
        parser.error(f"the races {TRL_RACES} need --data: a folder with train.source and train.target.")
    if options.python:
        parser.error(f"the races {TRL_RACES} take no --python. Start the benchmark with that interpreter.")
    if options.steps < 2:
        parser.error("--steps must be at least 2, because the first one compiles.")
    try:
        options.data = finetuning.training_file(options.data)
    except FileNotFoundError as error:
        parser.error(str(error))
    return options


def hold_race(name: str, options: argparse.Namespace, clock: Clock, scratch: Path) -> Results:
    """Run it as the options say, and print its table."""
    rounds = options.rounds or (1 if name in finetuning.RACES else 3)
    if name in finetuning.RACES:
        job = dataclasses.replace(
            FineTuning(str(options.data), steps=options.steps), **finetuning.RACES[name] | options.job
        )
        peers = finetuning.trl_peers(job.batch) | {f"TRL, {json.dumps(each)}": each for each in options.trl}
        peers = {peer: settings for peer, settings in peers.items() if peer not in options.without}
        return finetuning.run_race(job, peers, rounds, clock, scratch)

    race = (gpu_races(options.gpus) if options.gpus else cpu_races())[name]
    race = dataclasses.replace(
        race,
        job=dataclasses.replace(race.job, **options.job),
        peers=tuple(peer for peer in race.peers if peer not in options.without),
        variants={variant: changes for variant, changes in race.variants.items() if variant not in options.without},
        targets={} if options.job else race.targets,  # they are for the job as it stands
    )
    results = run_race(race, [sys.executable, *options.python], rounds, clock, scratch)
    print_race(race, results)
    return results


def main() -> None:
    options = read_options()
    clock = Clock(options.limit, options.total_limit)
    print(describe_machine("jax", "torch", "transformers", *(["trl"] if options.data else [])))
    failed = False
    with tempfile.TemporaryDirectory() as scratch:
        for name in options.races:
            failed |= went_wrong(hold_race(name, options, clock, Path(scratch)))
            sys.stdout.flush()
    sys.exit(1 if failed else 0)


if __name__ == "__main__":
    main()
