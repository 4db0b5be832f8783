"""Prints the CPU levels below the one in use, for `make test` to run the kernels' tests on."""

from varlen import _core

if __name__ == "__main__":
    levels = _core.supported_cpu_levels()
    print(*levels[: levels.index(_core.cpu_level())])
