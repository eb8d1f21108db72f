"""Lets aiter's own Python run without ROCm: only the device query and the native calls are replaced."""

import ast
import inspect
import os
import re
import shutil
from importlib import import_module
from pathlib import Path
from types import SimpleNamespace

from standins import HERE, after_import, clock, device


def prepare(source, work):
    """A copy of the tree, since aiter can rewrite its own tables; and the variables to run it with."""
    from tuner.aiter.tree import AiterTree

    built = shutil.ignore_patterns("__pycache__", "*.so", "build", "flydsl_cache")
    shutil.copytree(source / "aiter", work / "tree/aiter", ignore=built)
    for name in ("csrc", "hsa"):
        (work / "tree" / name).symlink_to(AiterTree(source.resolve()).path(name))
    paths = {"ROCM_HOME": HERE, "AITER_JIT_DIR": work / "jit", "AITER_ROOT_DIR": work / "home"}
    variables = {name: str(path) for name, path in paths.items()}
    variables["FRESH_PYTHON"] = "1"  # `install` has to come before torch and Triton
    return work / "tree", {**variables, "AITER_LOG_LEVEL": "ERROR"}


def install():
    os.environ.update(TRITON_INTERPRET="1")
    after_import("triton", _give_triton_a_target)
    after_import("triton.runtime.interpreter", _complete_the_interpreter)
    after_import("torch", _accept_old_schemas)
    after_import("aiter.tuned_gemm", _never_capturing)
    after_import("aiter.jit.core", _replace_natives)
    after_import("aiter.fused_moe", _standin("native_moe", "install"))
    after_import("aiter.ops.triton.quant.fused_mxfp4_quant", _standin("native_moe", "install_quantiser"))
    for name in ("aiter.ops.gemm_op_a8w8", "aiter.ops.gemm_op_a16w16", "aiter.tuned_gemm"):
        after_import(name, _standin("native_gemm", "install"))
    after_import("aiter.ops.flydsl.gemm_a8w8_bpreshuffle_8wave", _standin("native_gemm", "install_eight_waves"))
    for name in ("gemm_a16w16", "gemm_a8w8_blockscale"):
        after_import(f"aiter.ops.triton.gemm.basic.{name}", _standin("native_gemm", "install_triton"))
    after_import("aiter.ops.flydsl", _standin("native_gemm", "install_flydsl"))
    after_import("opus_gemm_tune", _standin("native_gemm", "install_opus_tuner"))


def _standin(file, name):
    return lambda module: getattr(import_module(f"standins.{file}"), name)(module)


def _give_triton_a_target(triton):
    from triton.backends.compiler import GPUTarget

    target = GPUTarget("hip", device()[0], 64)
    triton.runtime.driver.set_active(SimpleNamespace(get_current_target=lambda: target, get_benchmarker=lambda: None))


def _complete_the_interpreter(interpreter):
    """What aiter's quantiser needs and Triton 3.6 lacks here: a tensor as a loop bound, `x.floor()` and `not mask`."""
    patch = interpreter._patch_lang_tensor

    def patch_further(tensor, scope):
        patch(tensor, scope)
        scope.set_attr(tensor, "__index__", lambda self: int(self.handle.data.item()))
        scope.set_attr(tensor, "floor", lambda self: interpreter.tl.floor(self))

    def widened(operand):
        if not operand.dtype.is_bf16():
            return operand
        return interpreter.TensorHandle((operand.data.astype("uint32") << 16).view("float32"), interpreter.tl.float32)

    builder = interpreter.InterpreterBuilder
    dot = builder.create_dot
    builder.create_dot = lambda self, a, b, *rest: dot(self, widened(a), widened(b), *rest)  # it cannot multiply bf16
    if os.environ.get("STANDIN_TILE_CLOCK"):  # each product of two tiles takes the same made-up time
        plain, scaled = builder.create_dot, builder.create_dot_scaled
        builder.create_dot = lambda *args: (clock.spend(1), plain(*args))[1]
        builder.create_dot_scaled = lambda *args: (clock.spend(1), scaled(*args))[1]
    builder.create_assume = lambda *_: None  # aiter assumes a stride that it passes as 0 to be positive
    interpreter._patch_lang_tensor = patch_further
    interpreter.ASTTransformer.visit_Module = lambda self, node: self.generic_visit(_NotOfEach().visit(node))


class _NotOfEach(ast.NodeTransformer):
    def visit_UnaryOp(self, node):
        self.generic_visit(node)
        negate = ast.parse("lambda x: ~x if getattr(x, 'shape', ()) else not x", mode="eval").body
        return ast.Call(negate, [node.operand], []) if isinstance(node.op, ast.Not) else node


def _never_capturing(module):
    module.torch.cuda.is_current_stream_capturing = lambda: False


def _accept_old_schemas(torch):
    define = torch.library.Library.define
    torch.library.Library.define = lambda self, schema, *a, **k: define(self, schema.removeprefix("aiter::"), *a, **k)


class _Member:
    """Behaves as a member of a pybind11 enum does."""

    def __new__(cls, value):
        return next(member for member in cls.members if member.value == int(value))

    def __index__(self):
        return self.value

    def __str__(self):
        return f"{type(self).__name__}.{self.name}"

    def __repr__(self):
        return f"<{self}: {self.value}>"


def _enums(root):
    headers = (root / "csrc/include" / name for name in ("aiter_enum.h", "mx_quant_utils.h"))
    text = "".join(re.sub("//.*", "", path.read_text()) for path in headers if path.exists())
    enums = {}
    for name, body in re.findall(r"enum class (\w+)[^{;]*{(.*?)}", text, re.DOTALL):
        enums[name] = enum = type(name, (_Member,), {"members": []})
        for label, _, given in (item.partition("=") for item in body.split(",") if item.strip()):
            member = object.__new__(enum)
            follows = enum.members[-1].value + 1 if enum.members else 0
            member.name, member.value = label.strip(), int(given) if given else follows
            enum.members.append(member)
            setattr(enum, member.name, member)
    return enums


def _replace_natives(core):
    from standins import native_gemm, natives
    from tuner.aiter.tree import AiterTree
    from tuner.ops.gemm.a4w4.native_families import listing_for

    root = Path(core.__file__).parents[2]
    enums, ck_names = _enums(root), [*listing_for("a4w4_", AiterTree(root)).by_name]

    def call(name, given):
        if name in native_gemm.NATIVES:
            return native_gemm.NATIVES[name](**given)
        tensors = list(given.values())[:5]
        if name == "gemm_a4w4_asm":
            return natives.asm_gemm(*tensors, given["kernelName"], given["log2_k_split"])
        if name == "gemm_a4w4_blockscale_tune":
            return natives.ck_gemm(*tensors, ck_names[given["kernelId"]], given["splitK"])
        if name == "gemm_a4w4_blockscale":
            return natives.serving_ck_gemm(*tensors, given.get("kernelName"), given["splitK"], ck_names[0])
        return given.get("out", given.get("Out", given.get("Y")))

    def compile_ops(module, fc_name=None, *args, **options):
        def replace(declared):
            if fc_name in enums:
                return enums[fc_name]
            if declared.__name__ == "get_padded_m":
                return _padded_m
            signature = inspect.signature(declared)

            def native(*args, **kwargs):
                bound = signature.bind(*args, **kwargs)
                bound.apply_defaults()
                result = call(declared.__name__.strip("_"), bound.arguments)
                return {int: 0, None: None}.get(signature.return_annotation, result)

            # Through aiter's own torch schema, which refuses arguments of the wrong type.
            return core.torch_compile_guard(device="cpu", calling_func_=declared)(native)

        return replace

    core.compile_ops, core.get_module = (
        compile_ops,
        lambda name: SimpleNamespace(**enums, getHipblasltKernelName="Cijk_{}".format),
    )


def _padded_m(m, n, k, level):
    if level:
        return 8192 if m > 8192 and n > 4096 else 2 ** (m - 1).bit_length()
    step = next(step for limit, step in ((256, 16), (1024, 32), (4096, 64), (m, 128)) if m <= limit)
    return m + -m % step
