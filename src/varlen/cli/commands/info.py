import platform
import sys


def info() -> None:
    """Print what was built and what is in use."""
    import torch

    import varlen
    from varlen import _core

    gpus = [torch.cuda.get_device_name(index) for index in range(torch.cuda.device_count())]
    rows = {
        "varlen": varlen.__version__,
        "python": platform.python_version(),
        "torch": torch.__version__,
        "compiler": _core.compiler(),
        "CPU levels built": ", ".join(_core.built_cpu_levels()),
        "CPU level in use": _core.cpu_level(),
        "kernel threads": _core.kernel_threads(),
        "CUDA built": _core.cuda_build() or "no",
        "GPUs": ", ".join(gpus) or "none",
    }
    for name, value in rows.items():
        print(f"{name:<18}{value}")
    if gpus and _core.cuda_build() is None:
        print(
            "\nWARNING: this machine has a GPU, but varlen was built without CUDA, so its kernels "
            "refuse CUDA tensors. Put nvcc on PATH and install varlen again.",
            file=sys.stderr,
        )
