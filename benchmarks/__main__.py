"""Runs the benchmarks named, or all of them, each in a process of its own."""

import subprocess
import sys
from pathlib import Path

known = sorted(path.stem.removeprefix("bench_") for path in Path(__file__).parent.glob("bench_*"))
chosen = sys.argv[1:] or known
if unknown := set(chosen) - set(known):
    sys.exit(f"no benchmark {', '.join(sorted(unknown))}; there are: {', '.join(known)}")
failed = [
    name
    for name in chosen
    if subprocess.run([sys.executable, "-m", f"benchmarks.bench_{name}"]).returncode
]
sys.exit(f"failed: {', '.join(failed)}" if failed else 0)
