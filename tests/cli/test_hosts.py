"""Two real processes on loopback."""

import itertools
import signal

import pytest

import jaxmp
from jaxmp import JaxmpError
from jaxmp.cli.hosts import HostOptions, read_launch
from jaxmp.cli.main import main
from tests import two_hosts
from tests.helpers import TINY_LLAMA, arrays, assert_close, logged, mesh, read_json, run, tiny
from tests.processes import finish, free_address, lm_job, rows_of, start, start_two, wait_until


@pytest.mark.slow
def test_the_python_interface_gives_the_one_process_results_from_half_the_reading(tmp_path):
    jaxmp.save(tiny(TINY_LLAMA), tmp_path / "base")
    address, program = free_address(), (two_hosts.__file__,)
    pair = [
        start([address, rank, tmp_path / "base", tmp_path], tmp_path / f"{rank}.log", 2, program) for rank in (0, 1)
    ]
    wanted = two_hosts.work(tmp_path / "base", tmp_path / "one", mesh("1x1"), mesh("1x1"))
    for status, output in list(map(finish, pair)):
        assert status == 0, output
    results = [read_json(tmp_path / f"{rank}.json") for rank in (0, 1)]
    for result in results:
        assert_close(result["losses"], wanted["losses"])
        assert result["mean_id"] == wanted["mean_id"]
        assert result["streamed"] == wanted["streamed"]
        assert result["ids"] == wanted["ids"] and "already exists" in result["refusal"]
        assert result["weights_read"] == pytest.approx(wanted["weights_read"] / 2, rel=0.02)
    assert [result["tracked"] for result in results] == [[3], []]
    first_epoch = [result["examples_read"][:6] for result in results]  # the next batch is read ahead
    assert sorted(first_epoch[0] + first_epoch[1]) == list(range(12))
    assert all(len(result["examples_read"]) <= 8 for result in results)
    theirs = arrays(jaxmp.load(tmp_path / "one" / "saved"))
    for path, value in arrays(jaxmp.load(tmp_path / "saved")).items():
        assert abs(value - theirs[path]).mean() < 1e-5, path


@pytest.mark.slow
def test_the_command_survives_a_signal_and_a_killed_process_with_the_one_process_curve(tmp_path):
    job = [*lm_job(tmp_path, 40), "--holdout", 0.12, "--eval-interval", 20, "--save-interval", 10]
    split, out = [*job, "--out", tmp_path / "two", "--mesh", "data=2,model=2", "--fsdp"], tmp_path / "two"

    pair = start_two(split, tmp_path)
    assert wait_until(lambda: len(rows_of(out)) >= 3, pair[1]), finish(pair[1])
    pair[1].send_signal(signal.SIGTERM)
    assert [finish(process)[0] for process in pair] == [143, 143], finish(pair[0])
    assert jaxmp.checkpoint.runs.pick_checkpoint(out, "latest").name in (str(len(rows_of(out)) + n) for n in (0, 1))

    pair, before = start_two(split, tmp_path), len(rows_of(out))
    assert wait_until(lambda: len(rows_of(out)) > before + 1, pair[1]), finish(pair[1])
    pair[1].kill()
    assert finish(pair[0])[0] != 0 and len(rows_of(out)) < 40

    pair = start_two([*split, "--json"], tmp_path)
    run(main, *job, "--out", tmp_path / "one", "--mesh", "model=1")
    (status, output), (other_status, other_output) = map(finish, pair)
    assert (status, other_status) == (0, 0), output + other_output
    assert '"eval_perplexity"' in output and "loss" not in other_output
    ours, theirs = logged(out), logged(tmp_path / "one")
    assert_close([row["loss"] for row in ours], [row["loss"] for row in theirs], atol=1e-3)
    assert_close(*([rows[step - 1]["eval_loss"] for step in (20, 40)] for rows in (ours, theirs)))


SLURM = {"SLURM_STEP_NUM_TASKS": "4", "SLURM_PROCID": "3", "SLURM_LOCALID": "1", "SLURM_STEP_NUM_NODES": "2"}
MPI = {"OMPI_COMM_WORLD_SIZE": "2", "OMPI_COMM_WORLD_RANK": "1", "OMPI_COMM_WORLD_LOCAL_RANK": "0"}
MPI |= {"OMPI_COMM_WORLD_LOCAL_SIZE": "1"}


@pytest.mark.parametrize(
    ("environment", "gpus", "wanted"),
    [
        (SLURM, "0,1,2,3", (4, 3, [2, 3], "slurm")),
        (SLURM, "5", (4, 3, [0], "slurm")),
        (SLURM | {"SLURM_STEP_NUM_NODES": "4", "SLURM_LOCALID": "0"}, "0,1,2,3", (4, 3, [0, 1, 2, 3], "slurm")),
        (MPI | {"OMPI_MCA_orte_hnp_uri": "any"}, "0,1", (2, 1, [0, 1], "ompi")),
    ],
)
def test_a_launcher_gives_each_process_its_rank_and_its_share_of_the_gpus(environment, gpus, wanted):
    launch = read_launch(environment | {"CUDA_VISIBLE_DEVICES": gpus}, HostOptions())
    assert (launch.num_processes, launch.process_id, launch.local_device_ids, launch.cluster_detection_method) == wanted


def test_flags_win_over_a_launcher_and_a_local_coordinator_listens_only_there():
    flags = HostOptions(coordinator="localhost:12355", num_processes=8, process_id=0)
    launch = read_launch(SLURM | {"JAX_LOCAL_DEVICE_IDS": "0"}, flags)
    assert (launch.num_processes, launch.process_id, launch.local_device_ids) == (8, 0, None)
    assert (launch.coordinator_bind_address, launch.cluster_detection_method) == ("localhost:12355", "deactivate")
    assert read_launch(SLURM, HostOptions(coordinator="node1:12355")).coordinator_bind_address is None


def test_launches_that_are_alone_or_wrong():
    assert read_launch({"SLURM_NTASKS": "4", "SLURM_PROCID": "0", "SLURM_LOCALID": "0"}, HostOptions()) is None
    for environment, flags, message in [
        (MPI, HostOptions(), r"needs --coordinator HOST:PORT\."),
        ({}, HostOptions(coordinator="a:1", num_processes=2, process_id=2), "from 0 to 1, not 2"),
        ({}, HostOptions(coordinator="node1", num_processes=2, process_id=0), "takes HOST:PORT"),
    ]:
        with pytest.raises(JaxmpError, match=message):
            read_launch(environment, flags)


def slurm(tasks_per_node, **others):
    """The variables of each task of a job."""
    places = [(node, local) for node, tasks in enumerate(tasks_per_node) for local in range(tasks)]
    job = {
        "SLURM_STEP_NUM_TASKS": len(places),
        "SLURM_STEP_NUM_NODES": len(tasks_per_node),
        "SLURM_STEP_TASKS_PER_NODE": ",".join(
            f"{n}(x{len(list(run))})" for n, run in itertools.groupby(tasks_per_node)
        ),
    }
    return [
        job | others | {"SLURM_PROCID": rank, "SLURM_NODEID": node, "SLURM_LOCALID": local}
        for rank, (node, local) in enumerate(places)
    ]


def two_nodes(names, per_node, **others):
    ranks = range(2 * per_node)
    return [dict(zip(names, (2 * per_node, r, r % per_node, per_node), strict=True)) | others for r in ranks]


TORCHRUN = ("WORLD_SIZE", "RANK", "LOCAL_RANK", "LOCAL_WORLD_SIZE")
OPEN_MPI = tuple(f"OMPI_COMM_WORLD_{name}" for name in ("SIZE", "RANK", "LOCAL_RANK", "LOCAL_SIZE"))
MPICH = ("PMI_SIZE", "PMI_RANK", "MPI_LOCALRANKID", "MPI_LOCALNRANKS")
COORDINATOR = {"JAX_COORDINATOR_ADDRESS": "node0:1234"}
JOBS = {
    "a task a node": slurm([1, 1]),
    "a task a GPU": slurm([4, 4]),
    "unequal nodes": slurm([4, 2]),
    "bound to GPUs": [task | {"CUDA_VISIBLE_DEVICES": task["SLURM_LOCALID"]} for task in slurm([4, 4])],
    "bound to pairs": [
        task | {"CUDA_VISIBLE_DEVICES": ("0,1", "2,3")[task["SLURM_LOCALID"]]}
        for task in slurm([2, 2], SLURM_GPUS_PER_TASK=2)
    ],
    "--gpu-bind=none": slurm([4, 4], SLURM_GPUS_PER_TASK=1, SLURM_GPU_BIND="none"),
    "--tres-bind": slurm([4, 4], SLURM_GPUS_PER_TASK=1, SLURM_TRES_BIND="gres/gpu:none"),
    "torchrun under srun": two_nodes(TORCHRUN, 4, MASTER_ADDR="node0", MASTER_PORT=29500, **slurm([1, 1])[0]),
    "open mpi": two_nodes(OPEN_MPI, 2, **COORDINATOR),
    "mpich": two_nodes(MPICH, 4, **COORDINATOR),
}


@pytest.mark.parametrize("job", JOBS)
def test_each_launcher_uses_every_gpu_of_two_nodes_exactly_once(job):
    used, ranks = [], []
    for variables in JOBS[job]:
        environment = {"CUDA_VISIBLE_DEVICES": "0,1,2,3"} | {name: str(value) for name, value in variables.items()}
        launch = read_launch(environment, HostOptions())
        visible = environment["CUDA_VISIBLE_DEVICES"].split(",")
        used += [int(visible[index]) for index in launch.local_device_ids]
        ranks.append((launch.process_id, launch.num_processes))
    assert used == [0, 1, 2, 3] * 2
    assert ranks == [(rank, len(ranks)) for rank in range(len(ranks))]


@pytest.mark.slow
def test_launches_that_would_hang_or_leave_gpus_idle():
    def launch(variables):
        return read_launch(
            {"CUDA_VISIBLE_DEVICES": "0,1,2,3"} | {k: str(v) for k, v in variables.items()}, HostOptions()
        )

    assert launch(slurm([4], SLURM_PTY_PORT=40000)[0]) is None
    assert launch(JOBS["torchrun under srun"][0]).coordinator_address == "node0:29501"
    for tasks in (3, 8):
        with pytest.raises(JaxmpError, match=f"{tasks} processes cannot share its 4 GPUs equally"):
            launch(slurm([tasks])[0])
    with pytest.raises(JaxmpError, match="needs --coordinator"):
        launch(two_nodes(MPICH, 4)[0])
    assert jaxmp.join_hosts() == 1
