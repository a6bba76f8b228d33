"""Time and peak memory of conversion, beside PyTorch and `cp`: `python -m benchmarks.convert`.

The checkpoints are made up: a LLaMA of about 0.6 GB in Meta's layout, and a GLM of about 6 GB whose tensors are
views of one flat storage per shard, as ZeRO leaves them. Each job runs in a fresh process, with the source in
the page cache; none waits for its output to reach the disk. "Work" leaves out the imports; "Whole" includes them.
"""

import argparse
import json
import os
import shutil
import statistics
import subprocess
import tempfile
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np

from benchmarks.harness import describe_machine, peak_memory, print_table, run_worker

CASES: dict[str, dict[str, Any]] = {
    "llama": {"size": 1024, "layers": 18, "mlp": 2816, "vocab": 32000, "shards": 2, "target": "meta"},
    "glm": {"size": 3072, "layers": 25, "mlp": 12288, "vocab": 50048, "shards": 4, "target": "glm"},
}
Job = Callable[[], object]


def table_of(case: str) -> dict[str, tuple[tuple[int, ...], int | None]]:
    """Each tensor's whole shape and split axis."""
    size, layers, mlp, vocab = list(CASES[case].values())[:4]
    table: dict[str, tuple[tuple[int, ...], int | None]]
    if case == "llama":
        table = {"tok_embeddings": ((vocab, size), 1), "output": ((vocab, size), 0), "norm": ((size,), None)}
        block = {f"attention.w{name}": ((size, size), int(name == "o")) for name in "qkvo"}
        block |= {"feed_forward.w1": ((mlp, size), 0), "feed_forward.w3": ((mlp, size), 0)}
        block |= {"feed_forward.w2": ((size, mlp), 1)}
        for index in range(layers):
            table |= {f"layers.{index}.{name}": row for name, row in block.items()}
            table |= {f"layers.{index}.{name}_norm": ((size,), None) for name in ("attention", "ffn")}
        return {f"{name}.weight": row for name, row in table.items()}
    table = {"word_embeddings.weight": ((vocab, size), 0)}
    table |= {f"transformer.{name}position_embeddings.weight": ((1025, size), None) for name in ("", "block_")}
    linears = {"attention.query_key_value": ((3 * size, size), 0), "attention.dense": ((size, size), 1)}
    linears |= {"mlp.dense_h_to_4h": ((mlp, size), 0), "mlp.dense_4h_to_h": ((size, mlp), 1)}
    norms = ["transformer.final_layernorm"]
    for prefix in (f"transformer.layers.{index}." for index in range(layers)):
        norms += [f"{prefix}input_layernorm", f"{prefix}post_attention_layernorm"]
        for name, (shape, axis) in linears.items():
            table |= {f"{prefix}{name}.weight": (shape, axis), f"{prefix}{name}.bias": (shape[:1], None if axis else 0)}
    return table | {f"{norm}.{kind}": ((size,), None) for norm in norms for kind in ("weight", "bias")}


def shard_path(case: str, folder: Path, rank: int) -> Path:
    return folder / (f"consolidated.{rank:02d}.pth" if case == "llama" else f"mp_rank_{rank:02d}_model_states.pt")


def make(case: str, _: Path, out: Path) -> Job:
    import torch

    def job() -> None:
        settings = CASES[case]
        count = settings["shards"]
        out.mkdir()
        for rank in range(count):
            shapes = {
                name: torch.Size(n // count if dim == axis else n for dim, n in enumerate(shape))
                for name, (shape, axis) in table_of(case).items()
            }
            sizes = [shape.numel() for shape in shapes.values()]
            flat = torch.randint(0, 2**14, (sum(sizes),), dtype=torch.int16).view(torch.float16)
            weights = {name: part.view(shapes[name]) for name, part in zip(shapes, flat.split(sizes), strict=True)}
            for name, (_, axis) in table_of(case).items():
                if axis is None:
                    weights[name].fill_(1)
            whole = {"module": weights} if case == "glm" else {name: w.clone() for name, w in weights.items()}
            torch.save(whole, shard_path(case, out, rank))
        if case == "llama":
            params = {"dim": settings["size"], "n_layers": settings["layers"], "n_heads": settings["size"] // 64}
            (out / "params.json").write_text(json.dumps(params))

    return job


def torch_join(case: str, source: Path, out: Path) -> Job:
    import torch

    def job() -> None:
        shards = [torch.load(shard_path(case, source, rank)) for rank in range(CASES[case]["shards"])]
        shards, joined = [shard.get("module", shard) for shard in shards], {}
        for name, (_, axis) in table_of(case).items():
            pieces = [shard[name] for shard in shards]
            if "query_key_value" in name:
                pieces = [piece.chunk(3)[part] for part in range(3) for piece in pieces]
            joined[name] = pieces[0].clone() if axis is None else torch.cat(pieces, axis)
        out.mkdir()
        torch.save(joined, out / "model.pt")

    return job


def jaxmp_job(*flags: str) -> Callable[[str, Path, Path], Job]:
    def prepare(case: str, source: Path, out: Path) -> Job:
        import jaxmp.checkpoint.writer
        import jaxmp.converters.convert  # noqa: F401 (imported now, to time the work apart)
        from jaxmp.cli.convert import main

        given = [flag.format(**CASES[case]) for flag in flags]
        return lambda: main(
            [str(source), str(out), f"--num-heads={CASES[case]['size'] // 64}", *given], standalone_mode=False
        )

    return prepare


def jaxmp_load(case: str, source: Path, out: Path) -> Job:
    import jax

    jax.config.update("jax_num_cpu_devices", 8)
    jax.config.update("jax_platforms", "cpu")
    from flax import nnx

    from jaxmp import load, make_mesh
    from jaxmp.checkpoint.checksums import RunningChecksum

    hashing: list[float] = []

    add = RunningChecksum.add

    def timed_add(self: RunningChecksum, rows: np.ndarray) -> None:
        start = time.perf_counter()
        add(self, rows)
        hashing.append(time.perf_counter() - start)

    RunningChecksum.add = timed_add

    def job() -> dict[str, float]:
        config = {"num_heads": CASES[case]["size"] // 64}
        model = load(source, mesh=make_mesh(model=8), param_dtype="float16", config=config)
        held = sum(x.addressable_shards[0].data.nbytes for x in jax.tree.leaves(nnx.state(model, nnx.Param)))
        return {"device": held, "checksums": sum(hashing)}

    return job


def copy(case: str, source: Path, out: Path) -> Job:
    return lambda: subprocess.run(["cp", "-r", "--reflink=never", source, out], check=True)


# Each job's title, function, and whether it starts from the Orbax checkpoint.
JOBS: dict[str, tuple[Callable[[str, Path, Path], Job], bool]] = {
    "`cp`": (copy, False),
    "`torch.load`, join, save": (torch_join, False),
    "import": (jaxmp_job(), False),
    "export to the same shards": (jaxmp_job("--to={target}", "--mp={shards}"), True),
    "export to hf": (jaxmp_job("--to=hf"), True),
    "load the shards onto 8 devices": (jaxmp_load, False),
    "load from Orbax onto 8 devices": (jaxmp_load, True),
}


def work(title: str, case: str, source: str, out: str) -> None:
    job = (make if title == "make" else JOBS[title][0])(case, Path(source), Path(out))
    start = time.perf_counter()
    result = job()
    extra = result if isinstance(result, dict) else {}
    print(json.dumps({"work": time.perf_counter() - start, "peak": peak_memory(), **extra}))


def measure(case: str, folder: Path, rounds: int) -> None:
    source, converted, out = folder / "source", folder / "converted", folder / "out"
    run_worker("benchmarks.convert", "make", case, source, source)
    run_worker("benchmarks.convert", "import", case, source, converted)
    os.sync()
    runs: dict[str, list[dict[str, float]]] = {title: [] for title in JOBS}
    for _ in range(rounds):
        for title, (_, from_orbax) in JOBS.items():
            start_from = converted if from_orbax else source
            subprocess.run(["find", start_from, "-type", "f", "-exec", "cat", "{}", "+"], stdout=subprocess.DEVNULL)
            start = time.perf_counter()
            result = run_worker("benchmarks.convert", title, case, start_from, out)
            runs[title].append(result | {"whole": time.perf_counter() - start})
            shutil.rmtree(out, ignore_errors=True)
            os.sync()

    sizes = [2 * shape[0] * (shape[1:] or (1,))[0] for shape, _ in table_of(case).values()]
    medians = {
        title: {key: statistics.median(r[key] for r in found) for key in found[0]} for title, found in runs.items()
    }
    peer, rows = medians["`torch.load`, join, save"], []
    for title, found in medians.items():
        bound = 1.4 * sum(sizes) if "device" in found else 2 * max(sizes)
        peak = f"{max(run['peak'] for run in runs[title]) / 1e6:,.0f}" if title != "`cp`" else ""
        peak += f" (bound {bound / 1e6 + 500:,.0f})" if "`" not in title else ""
        peak += f"; {found['device'] / sum(sizes):.1%} of the weights on a device" if "device" in found else ""
        rows.append(
            [title, *(f"{found[key]:.1f} s ({found[key] / peer[key]:.2f}x)" for key in ("work", "whole")), peak]
        )
    print(f"\n{case}: {sum(sizes) / 1e9:.2f} GB, largest tensor {max(sizes) / 1e6:.0f} MB")
    print_table(["Job", "Work", "Whole", "Peak RSS, MB"], rows)
    load = medians["load from Orbax onto 8 devices"]
    print(f"\nChecksums take {load['checksums']:.2f} s, {load['checksums'] / load['work']:.1%} of the load from Orbax.")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--cases", nargs="+", default=list(CASES), choices=list(CASES))
    parser.add_argument("--folder", help="where to write up to 18 GB of temporary files")
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--worker", nargs=4, help=argparse.SUPPRESS)
    options = parser.parse_args()
    if options.worker:
        return work(*options.worker)
    print(describe_machine("jax", "orbax-checkpoint", "torch"))
    for case in options.cases:
        with tempfile.TemporaryDirectory(dir=options.folder) as folder:
            measure(case, Path(folder), options.rounds)


if __name__ == "__main__":
    main()
