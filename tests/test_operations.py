"""The registered operations, and that nothing else knows one from another."""

import re

import pytest

from conformance import Conformance
from support import FP4, MOE_KEY, ROOT, cli, write
from tuner import kernels  # noqa: F401  it turns on the interpreter, which a test would turn off again as it ends
from tuner.ops.registry import aiter_operations, operations


class TestEachOperation(Conformance):
    @pytest.fixture(params=[shape for op in aiter_operations() for shape in op.examples], ids=str)
    def shape(self, request):
        return request.param


def test_no_code_outside_ops_names_a_kernel_column_or_an_operation():
    tables = [op.table for op in operations()]
    words = {word for fmt in tables for word in (fmt.op, *fmt.kernel_columns, *fmt.integer_columns)}
    quoted = re.compile(f"[\"']({'|'.join(words)})[\"']")
    # Our own kernels have arguments of the same names, and aiter's source has them too.
    sources = [
        path
        for path in ROOT.glob("tuner/**/*.py")
        if not {"ops", "kernels", "aiter"} & set(path.relative_to(ROOT).parts)
    ]
    found = {(path.name, word) for path in sources for word in quoted.findall(path.read_text())}
    found -= {
        (name, fmt.op) for fmt in tables for name in ("engines.py", "vllm.py")
    }  # they list which table each engine reads
    assert found == {("trials.py", "kernelId"), ("layers.py", "bf16")}  # a column of ours, and a number format


def test_shapes_that_differ_only_in_their_types_print_apart_and_can_be_typed():
    other = FP4.replace("Silu", "Swiglu").replace("torch.float4_e2m1fn_x2", "torch.float8_e4m3fn", 1)
    listed = cli("shapes", write("s.csv", MOE_KEY, f"16,256,64,4,2,{FP4}", f"16,256,64,4,2,{other}")).stdout.split()
    assert listed == ["16x256x64x4x2", "16x256x64x4x2:act_type=Swiglu:q_dtype_a=float8_e4m3fn"]
    assert cli("shapes", *listed).stdout.split() == listed
    assert cli("shapes", "A4W4:16x64x256", "fmoe:16x256x64x4x2").stdout.split() == ["16x64x256", listed[0]]


@pytest.mark.parametrize(
    ("args", "words"),
    [
        (["a5w5:16x64x256"], "no operation is called a5w5; there are a4w4"),
        (["16x64x256", "--op", "a5w5"], "no operation is called a5w5"),
        (["fmoe:16x64x256"], "a shape is TOKENxMODEL_DIM"),
        (["16x64x256:bias=True"], "a4w4 has no bias"),
    ],
)
def test_a_badly_typed_shape_is_refused(args, words):
    assert words in cli("shapes", *args, code=2).stderr


def test_op_selects_among_the_sources():
    result = cli("shapes", "cpu_gemm", "16x256x64x4x2", "--op", "fmoe")
    assert result.stdout == "16x256x64x4x2\n" and "a4w4 GEMM (3)" in result.stderr
