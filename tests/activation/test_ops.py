import inspect
import pickle
import time

import pytest
import torch

from tests.activation.cases import (
    assert_same,
    each_dtype,
    each_workload,
    forward_and_backward,
    inputs_of,
    randn,
)
from varlen.activation import ops
from varlen.activation._table import ROWS, WORKLOADS
from varlen.activation.kernel import Kernel

WITH_CLASS = [each for each in WORKLOADS if each.row.op]
FIRST = [each for each in WITH_CLASS if each.is_first]
TAIL = "kernel_map: Optional[Dict[str, varlen.activation.kernel.Kernel]] = None, tune: bool = False"


def build(workload, dtype=torch.float32, rows=4, columns=6, **extra):
    cls, shapes = getattr(ops, workload.row.op), workload.row.shapes(rows, columns)
    if workload.row.signature.startswith("M"):
        return cls(rows, columns, dtype, **extra)
    sizes = shapes if workload.row.signature.startswith("input") else [rows * columns]
    return cls(*sizes, dtype=dtype, **workload.options, **extra)


def test_the_table_has_every_class():
    assert sorted(row.op for row in ROWS if row.op) == sorted(ops.__all__)


@each_workload(FIRST)
def test_signature(workload):
    found = str(inspect.signature(getattr(ops, workload.row.op).__init__))
    assert found == f"(self, {workload.row.signature}, {TAIL})"


@each_workload(WITH_CLASS)
def test_a_call_is_the_function_with_autograd(workload, device):
    op = pickle.loads(pickle.dumps(build(workload, torch.bfloat16)))
    inputs = inputs_of(workload, 4, 6, dtype=torch.bfloat16, device=device)
    inputs[0][0, :3] = torch.tensor([torch.nan, torch.inf, -torch.inf])
    assert_same(forward_and_backward(op, inputs), forward_and_backward(workload.function, inputs))


@each_workload(FIRST)
def test_a_wrong_size_or_dtype_is_refused(workload):
    op = build(workload)
    with pytest.raises(
        ValueError, match=r"must have (24 elements, got 30|shape \[4, \d+\], got \[5,)"
    ):
        op(*inputs_of(workload, 5, 6))
    with pytest.raises(ValueError, match=r"dtype torch\.float32, got torch\.float16"):
        op(*inputs_of(workload, 4, 6, dtype=torch.float16))
    with pytest.raises(ValueError, match=r"dtype must be .* got torch\.int32"):
        build(workload, torch.int32)
    with pytest.raises(ValueError, match="must not be negative"):
        build(workload, rows=-1)


@each_workload(FIRST)
def test_an_overriding_kernels_forward_is_what_runs(workload):
    ((key, default),) = build(workload).default_kernel_map.items()
    assert key == workload.row.key

    class Shifted(default):
        def forward(self, *inputs):
            return super().forward(*inputs) + 100

    class FromScratch(Kernel):
        def forward(self, *inputs):
            return inputs[-1] * 3

    inputs = inputs_of(workload, 4, 6)
    for cls, wanted in ((Shifted, workload.function(*inputs) + 100), (FromScratch, inputs[-1] * 3)):
        op = build(workload, kernel_map={key: cls})
        assert op.kernel_map == {key: cls}
        assert type(op.kernel) is cls
        assert op.default_kernel_map == {key: default}
        assert_same(op(*inputs), wanted)


def test_a_bad_kernel_map_is_refused():
    with pytest.raises(ValueError, match="the key 'silu'; the only key is 'relu'"):
        ops.ReluFwdOp(4, torch.float32, kernel_map={"silu": Kernel})
    with pytest.raises(TypeError, match="must be a subclass of Kernel"):
        ops.ReluFwdOp(4, torch.float32, kernel_map={"relu": torch.relu})


@each_workload([each for each in FIRST if "inplace" in each.row.signature])
def test_in_place_returns_its_argument_whatever_the_kernel(workload, device):
    class Negated(Kernel):
        def forward(self, x):
            return -x

    (x,) = inputs_of(workload, 4, 6, device=device)
    for kernel_map, wanted in ((None, workload.function(x)), ({workload.row.key: Negated}, -x)):
        target = x.clone()
        assert build(workload, inplace=True, kernel_map=kernel_map)(target) is target
        assert_same(target, wanted)


def test_arguments_are_checked_and_kept():
    with pytest.raises(ValueError, match="approximate"):
        ops.GeluFwdOp(4, torch.float32, approximate="fast")
    for cls in (ops.ClampFwdOp, ops.ClampScalarFwdOp):
        with pytest.raises(ValueError, match="at least one of min and max"):
            cls((4,))
    with pytest.raises(ValueError, match="do not broadcast"):
        ops.ClampMinFwdOp((4,), (3,))
    op = ops.NanToNumFwdOp(4, torch.float16, posinf=9.0)
    assert (op.N_total, op.dtype, op.nan, op.posinf, op.neginf) == (
        4,
        torch.float16,
        0.0,
        9.0,
        None,
    )


def test_clamp_with_one_bound_that_broadcasts():
    op, x, bound = ops.ClampFwdOp((8,), max=(4, 1)), randn(8), randn(4, 1)
    assert_same(op(x, max=bound), torch.clamp(x, max=bound))
    assert_same(op(x, None, bound), torch.clamp(x, max=bound))
    assert op.eval_roofline() == (32, 4 * (8 + 4 + 32))
    with pytest.raises(ValueError, match="built without min"):
        op(x, bound, bound)


def test_rooflines():
    assert ops.ReluFwdOp(100, torch.float16).eval_roofline() == (100, 400)
    assert ops.SiluAndMulFwdOp(2, 50, torch.float32).eval_roofline() == (600, 1200)
    assert ops.ClampFwdOp((10,), (10,), ()).eval_roofline() == (20, 124)


def test_autotune_keeps_the_config_that_is_really_fastest(device):
    class Sleepy(Kernel):
        default_config = {"seconds": 0.002}  # noqa: RUF012
        autotune_configs = [{"seconds": seconds} for seconds in (0.002, 0, 0.001)]  # noqa: RUF012

        def forward(self, x):
            time.sleep(self.config["seconds"])
            return x

    state = torch.get_rng_state()
    op = ops.ReluFwdOp(8, torch.float32, kernel_map={"relu": Sleepy})
    assert op.kernel.config == {"seconds": 0.002}
    op.autotune(device)
    assert op.kernel.config == {"seconds": 0}
    assert ops.ReluFwdOp(
        8, torch.float32, kernel_map={"relu": Sleepy}, tune=True
    ).kernel.config == {"seconds": 0}
    assert_same(torch.get_rng_state(), state)


@each_dtype([torch.float16, torch.float32])
@each_workload([each for each in FIRST if each.row.key in ("gelu", "silu_and_mul", "clamp_tensor")])
def test_no_config_changes_a_result(workload, dtype, device):
    op = build(workload, dtype, 9, 1001, tune=True)
    assert op.kernel.config in op.kernel.autotune_configs
    inputs = inputs_of(workload, 9, 1001, dtype=dtype, device=device)
    wanted = forward_and_backward(workload.function, inputs)
    for config in op.kernel.autotune_configs:
        op.kernel.config = config
        assert_same(forward_and_backward(op, inputs), wanted)


def test_the_config_reaches_the_core():
    op = ops.SiluFwdOp(4, torch.float32)
    op.kernel.config["block"] = 100
    with pytest.raises(ValueError, match="block must be a multiple of 32 up to 512, got 100"):
        op(randn(4))


def test_an_op_compiles_whole():
    op, x = ops.SiluAndMulFwdOp(4, 6, torch.float32), randn(4, 12)
    assert_same(torch.compile(op, fullgraph=True, backend="aot_eager")(x), op(x))
