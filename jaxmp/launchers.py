"""Joining the other processes of a job: under Slurm, torchrun, Open MPI or MPICH, or as the user says."""

import os
import re
from collections.abc import Mapping
from dataclasses import asdict, dataclass
from pathlib import Path

from jaxmp.errors import JaxmpError
from jaxmp.options.flag import Section

_HOSTS = Section("Several hosts (found by themselves under srun, torchrun and mpirun)")

# The variables for the number of processes, this one's rank, its rank on its host, and the number on its host.
# The innermost launcher comes first: srun often starts one of the others. sbatch alone sets none of them.
_LAUNCHER_VARIABLES = {
    "torchrun": ("WORLD_SIZE", "RANK", "LOCAL_RANK", "LOCAL_WORLD_SIZE"),
    "ompi": (
        "OMPI_COMM_WORLD_SIZE",
        "OMPI_COMM_WORLD_RANK",
        "OMPI_COMM_WORLD_LOCAL_RANK",
        "OMPI_COMM_WORLD_LOCAL_SIZE",
    ),
    "mpich": ("PMI_SIZE", "PMI_RANK", "MPI_LOCALRANKID", "MPI_LOCALNRANKS"),
}
_SLURM_VARIABLES = ("SLURM_STEP_NUM_TASKS", "SLURM_PROCID", "SLURM_LOCALID")
# With one of these, Slurm gives each task its own GPUs, unless --gpu-bind=none says otherwise.
_SLURM_SHARING = ("SLURM_GPUS_PER_TASK", "SLURM_NTASKS_PER_GPU", "SLURM_GPU_BIND", "SLURM_TRES_BIND")


@dataclass(frozen=True, kw_only=True)
class HostOptions:
    coordinator: str | None = _HOSTS.flag(None, "A free port on the host of process 0.", metavar="HOST:PORT")
    num_processes: int | None = _HOSTS.flag(None)
    process_id: int | None = _HOSTS.flag(None)
    host_timeout: int = _HOSTS.flag(60, "Seconds of silence after which a process counts as dead.")


@dataclass(frozen=True, kw_only=True)
class Launch:
    """The arguments of `jax.distributed.initialize`. None leaves one to JAX."""

    coordinator_address: str | None
    coordinator_bind_address: str | None
    num_processes: int
    process_id: int
    local_device_ids: list[int] | None
    cluster_detection_method: str | None


@dataclass(frozen=True)
class _Launcher:
    """What the launcher says about this process."""

    name: str
    count: int
    rank: int
    local_rank: int
    local_count: int


def join_hosts(
    coordinator: str | None = None,
    num_processes: int | None = None,
    process_id: int | None = None,
    *,
    host_timeout: int = 60,
) -> int:
    """Join the job's other processes, if there are any, and return how many there are in all. Call it first.

    Under srun, torchrun and mpirun, the launcher's variables stand in for the arguments, and the processes of a host
    share its GPUs equally. `coordinator` is a free port on the host of process 0, as "HOST:PORT". A process that is
    silent for `host_timeout` seconds counts as dead. Calling it again does nothing.
    """
    import jax

    if jax.distributed.is_initialized():
        return jax.process_count()
    options = HostOptions(coordinator=coordinator, num_processes=num_processes, process_id=process_id)
    launch = read_launch(os.environ, options)
    if launch is None:
        return 1
    jax.config.update("jax_enable_preemption_service", False)  # it would swallow SIGTERM
    jax.distributed.initialize(
        **asdict(launch), heartbeat_timeout_seconds=host_timeout, shutdown_timeout_seconds=host_timeout
    )
    return launch.num_processes


def read_launch(environment: Mapping[str, str], options: HostOptions) -> Launch | None:
    """None for a process on its own. The flags win over a launcher's variables."""
    launcher = _find_launcher(environment)
    coordinator = options.coordinator or environment.get("JAX_COORDINATOR_ADDRESS")
    count = options.num_processes
    rank = options.process_id
    if launcher is not None:
        count = launcher.count if count is None else count
        rank = launcher.rank if rank is None else rank
        if coordinator is None and launcher.name == "torchrun":
            coordinator = _torchruns_coordinator(environment)
    if count == 1 or (count is None and rank is None and coordinator is None):
        return None

    # JAX can find the coordinator under Slurm and Open MPI 4. Open MPI 5 no longer sets the variable for it.
    name = None if launcher is None else launcher.name
    findable = name == "slurm" or (name == "ompi" and "OMPI_MCA_orte_hnp_uri" in environment)
    if count is None or rank is None or (coordinator is None and not findable):
        needed = "--coordinator HOST:PORT"
        if launcher is None:
            needed += ", --num-processes and --process-id"
        raise JaxmpError(f"To run on several hosts, every process needs {needed}.")
    if not 0 <= rank < count:
        raise JaxmpError(f"--process-id must be from 0 to {count - 1}, not {rank}.")

    bind_address = None
    if coordinator is not None and _host_of(coordinator) in ("localhost", "127.0.0.1"):
        bind_address = coordinator  # JAX would listen on every interface
    gpus = None
    if launcher is not None and "JAX_LOCAL_DEVICE_IDS" not in environment:
        gpus = _own_gpus(environment, launcher)
    return Launch(
        coordinator_address=coordinator,
        coordinator_bind_address=bind_address,
        num_processes=count,
        process_id=rank,
        local_device_ids=gpus,
        cluster_detection_method=_detection_method(coordinator, launcher),
    )


def _find_launcher(environment: Mapping[str, str]) -> _Launcher | None:
    for name, variables in _LAUNCHER_VARIABLES.items():
        if all(variable in environment for variable in variables):
            return _Launcher(name, *(int(environment[variable]) for variable in variables))
    if not all(variable in environment for variable in _SLURM_VARIABLES):
        return None
    if "SLURM_PTY_PORT" in environment:  # srun --pty gives the terminal to one task, and the others would never join
        return None
    count, rank, local_rank = (int(environment[variable]) for variable in _SLURM_VARIABLES)
    return _Launcher("slurm", count, rank, local_rank, _tasks_on_this_node(environment, count))


def _tasks_on_this_node(environment: Mapping[str, str], count: int) -> int:
    if "SLURM_STEP_TASKS_PER_NODE" not in environment or "SLURM_NODEID" not in environment:
        return -(-count // int(environment.get("SLURM_STEP_NUM_NODES", 1)))
    by_node: list[int] = []
    for tasks, nodes in re.findall(r"(\d+)(?:\(x(\d+)\))?", environment["SLURM_STEP_TASKS_PER_NODE"]):  # 4(x2),3
        by_node += [int(tasks)] * int(nodes or 1)
    return by_node[int(environment["SLURM_NODEID"])]


def _torchruns_coordinator(environment: Mapping[str, str]) -> str | None:
    """torchrun's own store listens on MASTER_PORT, so the next port is used."""
    if "MASTER_ADDR" not in environment or "MASTER_PORT" not in environment:
        return None
    return f"{environment['MASTER_ADDR']}:{int(environment['MASTER_PORT']) + 1}"


def _detection_method(coordinator: str | None, launcher: _Launcher | None) -> str | None:
    """How JAX is to find the coordinator."""
    if coordinator is not None:
        return "deactivate"
    return None if launcher is None else launcher.name


def _host_of(coordinator: str) -> str:
    host, _, port = coordinator.rpartition(":")
    if not (host and port.isdecimal() and int(port) < 2**16):
        raise JaxmpError(f"--coordinator takes HOST:PORT, such as node1:12355, not {coordinator!r}.")
    return host


def _own_gpus(environment: Mapping[str, str], launcher: _Launcher) -> list[int]:
    """An equal share of the GPUs that this process sees. JAX would take one, even as its host's only process."""
    if environment.get("JAX_PLATFORMS") == "cpu":
        visible = 0
    elif "CUDA_VISIBLE_DEVICES" in environment:
        visible = len(list(filter(None, environment["CUDA_VISIBLE_DEVICES"].split(","))))
    else:
        visible = len(list(Path("/dev").glob("nvidia[0-9]*")))
    processes = launcher.local_count
    if visible == 0 or (visible == 1 and launcher.name != "torchrun") or _slurm_has_shared(environment, launcher):
        return list(range(max(visible, 1)))  # there are none, or the launcher has shared them out already
    if visible % processes:
        raise JaxmpError(
            f"This host's {processes} processes cannot share its {visible} GPUs equally. Start one process for each "
            "host or for each GPU, or give each process its GPUs in JAX_LOCAL_DEVICE_IDS."
        )
    share = visible // processes
    return list(range(launcher.local_rank * share, (launcher.local_rank + 1) * share))


def _slurm_has_shared(environment: Mapping[str, str], launcher: _Launcher) -> bool:
    settings = [environment[variable] for variable in _SLURM_SHARING if variable in environment]
    return launcher.name == "slurm" and bool(settings) and not any("none" in setting for setting in settings)
