"""What importing varlen brings with it."""

import json
import subprocess
import sys

PROGRAM = """
import json, re, sys
import varlen
bare = sorted(sys.modules)
import torch, varlen.activation, varlen.ragged
varlen.Loader, varlen.Store
varlen.activation.silu(torch.randn(1 << 20))
pools = set(re.findall(r"\\S*/lib[gi]?omp[^/\\s]*", open("/proc/self/maps").read()))
print(json.dumps([bare, sorted(sys.modules), sorted(pools)]))
"""


def test_heavy_libraries_load_only_when_needed_and_openmp_only_once():
    output = subprocess.run([sys.executable, "-c", PROGRAM], capture_output=True, check=True)
    bare, in_use, pools = json.loads(output.stdout)
    assert not {"torch", "numpy"} & set(bare)
    assert not {"transformers", "pyarrow", "matplotlib"} & set(in_use)
    assert len(pools) == 1
