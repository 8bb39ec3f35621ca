"""`gevit info`"""

import platform
from importlib.metadata import PackageNotFoundError, version

from gevit.cli.common import print_table

PACKAGES = "gevit", "torch", "torchvision", "numba", "triton", "accelerate", "h5py", "tensorboard"


def info() -> None:
    """List the versions, devices, back ends and presets."""
    import torch

    from gevit.models import PRESETS
    from gevit_kernels import BACKENDS, choose_backend

    vectors = torch.backends.cpu.get_cpu_capability()
    rows = [("python", platform.python_version()), *((name, _version(name)) for name in PACKAGES)]
    rows.append(("cpu", f"{torch.get_num_threads()} threads, {vectors}"))
    for index in range(torch.cuda.device_count()):
        gpu = torch.cuda.get_device_properties(index)
        rows.append((f"cuda:{index}", f"{gpu.name}, {gpu.total_memory / 2**30:.0f} GiB"))
    best = torch.device("cuda" if torch.cuda.is_available() else "cpu")
    for backend in BACKENDS:
        device = torch.device("cpu") if backend == "numba" else best
        try:
            state = f"runs {choose_backend(backend, device, torch.float32)} on {device}"
        except ValueError as error:
            state = f"unavailable: {str(error).split(';')[0]}"
        rows.append((f"backend {backend}", state))
    print_table(["What", "Here"], [*rows, ("presets", ", ".join(PRESETS))])


def _version(package: str) -> str:
    try:
        return version(package)
    except PackageNotFoundError:
        return "not installed"
