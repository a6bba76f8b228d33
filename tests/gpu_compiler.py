"""Options that halve the time of compiling for described GPUs.

The tests read the optimised HLO and the memory plan, which XLA fixes before it generates kernels. Nothing runs those
kernels. So they are kept between programs, and a script stands in for `ptxas`, which XLA starts once for each.
"""

import importlib.util
from pathlib import Path

PTXAS = """#!/bin/sh
[ "$1" = --version ] && exec "{real}" --version
while [ "$1" != -o ]; do shift; done
echo unassembled > "$2"
"""


def quick_options(folder):
    """`folder` is for this process alone."""
    if importlib.util.find_spec("nvidia") is None or importlib.util.find_spec("nvidia.cuda_nvcc") is None:
        return {}
    real = Path(importlib.util.find_spec("nvidia.cuda_nvcc").submodule_search_locations[0])
    (folder / "nvvm").symlink_to(real / "nvvm")
    (folder / "bin").mkdir()
    (folder / "bin" / "ptxas").write_text(PTXAS.format(real=real / "bin" / "ptxas"))
    (folder / "bin" / "ptxas").chmod(0o755)
    return {"xla_gpu_cuda_data_dir": str(folder), "xla_gpu_kernel_cache_file": str(folder / "kernels")}
