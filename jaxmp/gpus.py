"""What the makers' data sheets say of common GPUs. Rates are for dense products, and links are one way."""

import re
from dataclasses import dataclass, replace

from jaxmp.errors import JaxmpError, real_number, unknown, whole_number

GIB = 2**30
PCIE = 25e9  # the bytes a second of PCIe 4.0 x16, in practice
USABLE = 0.92  # of the memory, which the commands let JAX take. CUDA and NCCL need the rest.


@dataclass(frozen=True)
class GPU:
    name: str
    kind: str  # its words in JAX's `device_kind`; empty for a card known only by its memory
    flops_16_bit: float
    flops_float32: float  # without TF32
    memory: int = 0  # bytes
    bandwidth: float = 0  # bytes a second, to its memory
    link: float = 0  # bytes a second, to another GPU of its host
    capability: tuple[int, int] = (8, 0)  # CUDA's compute capability
    cores: int = 108  # streaming multiprocessors
    # What is assumed of its cluster.
    per_node: int = 8
    network: float = 25e9  # bytes a second: its share of its node's network cards

    @property
    def supports_bfloat16(self) -> bool:
        return self.capability >= (8, 0)  # Ampere

    @property
    def half(self) -> str:
        """The 16-bit dtype to use on it."""
        return "bfloat16" if self.supports_bfloat16 else "float16"


# name, kind, 16-bit FLOP/s, float32 FLOP/s, memory, bandwidth, link, capability, cores
_A100 = GPU("A100-80GB", "A100", 312e12, 19.5e12, 80 * GIB, 2039e9, 300e9)
_V100 = GPU("V100-32GB", "V100", 125e12, 15.7e12, 32 * GIB, 900e9, 150e9, (7, 0), 80)
_H100 = GPU("H100", "H100", 989e12, 67e12, 84942979072, 3352e9, 450e9, (9, 0), 132)

# Of several that match, the first counts. The L4's and the L40S's memory is what error correction leaves.
GPUS = (
    GPU("A30", "A30", 165e12, 10.3e12, 24 * GIB, 933e9, PCIE, (8, 0), 56),
    _A100,
    replace(_A100, name="A100-40GB", memory=40 * GIB, bandwidth=1555e9),
    GPU("A6000", "A6000", 155e12, 38.7e12, 48 * GIB, 768e9, PCIE, (8, 6), 84),
    _V100,
    replace(_V100, name="V100-16GB", memory=16 * GIB),
    GPU("H100-PCIe", "H100 PCIe", 756e12, 51e12, _H100.memory, 2000e9, 2 * PCIE, (9, 0), 114),
    _H100,
    replace(_H100, name="H200", kind="H200", memory=140 * GIB, bandwidth=4800e9),
    GPU("B200", "B200", 2250e12, 75e12, 179 * GIB, 7700e9, 900e9, (10, 0), 148),
    GPU("L4", "L4", 121e12, 30.3e12, 45 * GIB // 2, 300e9, PCIE, (8, 9), 58),
    GPU("L40S", "L40S", 362e12, 91.6e12, 45 * GIB, 864e9, PCIE, (8, 9), 142),
    GPU("RTX4090", "RTX 4090", 165e12, 82.6e12, 24 * GIB, 1008e9, PCIE, (8, 9), 128),
    GPU("RTX5090", "RTX 5090", 209.5e12, 104.8e12, 32 * GIB, 1792e9, 2 * PCIE, (12, 0), 170),
)

_DESCRIPTION = re.compile(
    r"""
    \s* (?: (?P<count>\d+) \s* [x×*] \s* )?
    (?P<name>.*?)
    (?: (?: ^ | [\s_-]+ | (?<=[x×*]) ) (?P<gigabytes>\d+(?:\.\d+)?) \s* gi?b? )? \s*
    """,
    re.IGNORECASE | re.VERBOSE | re.DOTALL,
)
_MEMORY_SLACK = 0.02  # an "80 GB" H100 has 79.1 GiB


def gpu_of(device_kind: str) -> GPU | None:
    """The data sheet of the card that JAX calls `device_kind`, if it is known."""
    words = f" {device_kind.replace('-', ' ')} "
    return next((gpu for gpu in GPUS if f" {gpu.kind} " in words), None)


@dataclass(frozen=True, kw_only=True)
class Hardware:
    """What a user says of the GPUs and their cluster, in the units of data sheets. None keeps what is known."""

    gpus_per_node: int | None = None
    network_gbps: float | None = None  # gigabits a second, of all of a node's network cards
    gpu_tflops: float | None = None  # in dense 16-bit products
    gpu_bandwidth: float | None = None  # gigabytes a second, to its memory
    gpu_link: float | None = None  # gigabytes a second, one way, to another GPU of its node

    def __post_init__(self) -> None:
        for name, value in vars(self).items():
            if value is not None and not real_number(name, value):
                raise JaxmpError(f"{name} must be above 0. Leave it out to keep the default.")
        if self.gpus_per_node is not None:
            whole_number("gpus_per_node", self.gpus_per_node)

    def applied_to(self, gpu: GPU) -> GPU:
        per_node = self.gpus_per_node or gpu.per_node
        speedup = 1 if self.gpu_tflops is None else self.gpu_tflops * 1e12 / gpu.flops_16_bit
        return replace(
            gpu,
            per_node=per_node,
            network=gpu.network if self.network_gbps is None else self.network_gbps * 1e9 / 8 / per_node,
            flops_16_bit=gpu.flops_16_bit * speedup,
            flops_float32=gpu.flops_float32 * speedup,
            bandwidth=gpu.bandwidth if self.gpu_bandwidth is None else self.gpu_bandwidth * 1e9,
            link=gpu.link if self.gpu_link is None else self.gpu_link * 1e9,
        )


def other_gpu(name: str, memory: int) -> GPU:
    """A card known only by its memory. It is taken to be as fast as an A100 on PCIe."""
    return replace(_A100, name=name, kind="", memory=memory, link=PCIE)


def read_gpus(text: str) -> tuple[GPU, int]:
    """The card and the count in "8xA100-80GB", "H100" or "4x48GB"."""
    match = _DESCRIPTION.fullmatch(str(text))
    assert match  # the name takes any text
    name, gigabytes = match["name"], match["gigabytes"]
    count = int(match["count"] or 1)
    memory = None if gigabytes is None else round(float(gigabytes) * GIB)
    if count < 1 or memory == 0:
        raise JaxmpError(f"{text!r} describes no GPU. Write their number and kind, such as 8xA100-80GB.")

    named = [gpu for gpu in GPUS if _plain(gpu.kind) == _plain(name)]
    if memory is None:
        if not named:
            raise unknown("GPU", name, (gpu.name for gpu in GPUS), f"Give any other by its memory, as in {count}x48GB.")
        return named[0], count
    for gpu in named:
        if abs(gpu.memory - memory) < _MEMORY_SLACK * memory:
            return gpu, count
    title = f"{name}-{gigabytes}GB".lstrip("-")
    if named:
        return replace(named[0], name=title, memory=memory), count
    return other_gpu(title, memory), count


def _plain(name: str) -> str:
    """A card's name without case, separators and brands."""
    return re.sub(r"[\s_-]|nvidia|geforce|tesla|rtx|sxm\d?", "", name.lower())
