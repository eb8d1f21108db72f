"""What several test files share."""

import csv
import json
import os
import re
import shutil
import subprocess
import sys
import textwrap
import time
from itertools import product
from pathlib import Path

from typer.testing import CliRunner

import standins
from tuner.cli import app

ROOT = Path(__file__).parents[1]
GEMM_TABLE, MOE_TABLE = "a4w4_blockscale_tuned_gemm.csv", "tuned_fmoe.csv"
ASM = "_ZN5aiter41f4gemm_bf16_per1x32Fp4_BpreShuffle_{}E".format
GEMM_HEADER = "gfx,cu_num,M,N,K,kernelId,splitK,us,kernelName,tflops,bw,errRatio"
MOE_KEY = "token,model_dim,inter_dim,expert,topk,act_type,dtype,q_dtype_a,q_dtype_w,q_type,use_g1u1,doweight_stage1"
MOE_HEADER = f"gfx,cu_num,{MOE_KEY},block_m,ksplit,kernelName1,kernelName2,us,run_1stage"
FP4 = "ActivationType.Silu,torch.bfloat16,torch.float4_e2m1fn_x2,torch.float4_e2m1fn_x2,QuantType.per_1x32,1,0"
FP8 = "ActivationType.Silu,torch.bfloat16,torch.float8_e4m3fn,torch.float8_e4m3fn,QuantType.per_1x128,1,0"
CK_PAIR = "moe_ck2stages_gemm1_256x32x128x128_FP4X2,moe_ck2stages_gemm2_256x32x128x128_FP4X2"
FLYDSL_PAIR = "flydsl_moe1_afp4_wfp4_bf16_t32x64x256,flydsl_moe2_afp4_wfp4_bf16_t32x64x256_atomic"


def gemm_row(m=32, n=4096, k=512, name=None, split=0, us=5.0):
    return f"gfx950,256,{m},{n},{k},4,{split},{us},{ASM('32x128') if name is None else name},1.0,1.0,0.0"


def moe_row(token=16, sizes="7168,256,257,9", types=FP4, block_m=32, ksplit=0, names=FLYDSL_PAIR):
    return f"gfx950,256,{token},{sizes},{types},{block_m},{ksplit},{names},9.5,0"


def miss(m, n=64, k=256):
    table = f"/tmp/aiter_configs/{GEMM_TABLE}"
    return f"[aiter] shape is M:{m}, N:{n}, K:{k}, not found tuned config in {table}, will use default config!"


def write(path, *lines):
    path = Path(path)
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text("".join(f"{line}\n" for line in lines))
    return path


def rows(path):
    with open(path, newline="") as file:
        return list(csv.DictReader(file))


def contents(directory):
    """Of all files but the log, which every run adds to."""
    return {path: path.read_bytes() for path in Path(directory).rglob("*") if path.is_file() and path.name != "run.log"}


def cli(*args, code=0):
    """Runs a command in this process."""
    result = CliRunner().invoke(app, list(map(str, args)), catch_exceptions=False)
    assert result.exit_code == code, result.output
    return result


def cli_json(*args, code=0):
    return json.loads(cli(*args, "--json", code=code).stdout)


def fresh(env=None):
    """An environment whose Python processes start with nothing imported."""
    return {**(env or os.environ), "FRESH_PYTHON": "1"}


def command(*args):
    return [sys.executable, "-m", "tuner", *map(str, args)]


def run(*args, env=None, code=0, **options):
    """Runs a command in a process of its own."""
    done = subprocess.run(command(*args), env=env, capture_output=True, text=True, timeout=900, **options)
    assert done.returncode == code and "Traceback" not in done.stderr, done.stdout + done.stderr
    return done


def python(source, env=None):
    """The JSON that a script prints last."""
    script = f"import json\n{textwrap.dedent(source)}"
    done = subprocess.run([sys.executable, "-c", script], env=env, capture_output=True, text=True, timeout=900)
    assert done.returncode == 0, done.stdout + done.stderr
    return json.loads(done.stdout.splitlines()[-1])


def wait_for(condition, seconds=120):
    deadline = time.monotonic() + seconds
    while not condition():
        assert time.monotonic() < deadline, "waited in vain"
        time.sleep(0.02)


def made_up_us(m, n, block_m, block_n, split, warps):
    """Smooth, with a best that moves with the shape."""
    waves = -(-m // block_m) * -(-n // block_n) * split / 64
    return round(2 + split / 3 + max(waves, 1) * (block_m + block_n) / 8 / split + abs(warps - 4) / 2, 3)


def recording(path, sizes=((16, 512), (64, 512), (64, 4096)), gfx="sm90"):
    """An invented exhaustive run, in which 8 warps with 8 splits is always wrong."""
    lines = ["gfx,cu_num,M,N,K,family,BLOCK_M,BLOCK_N,SPLIT_K,num_warps,status,compile_s,rel_err,us,samples_us"]
    for (m, n), *params in product(sizes, (16, 32, 64, 128), (32, 64, 128, 256), (1, 2, 4, 8), (2, 4, 8)):
        us = made_up_us(m, n, *params)
        result = "wrong,1.0,0.5,," if params[2:] == [8, 8] else f"ok,1.0,1e-3,{us},{us} {us} {us}"
        lines.append(f"{gfx},64,{m},{n},1024,made_up,{','.join(map(str, params))},{result}")
    return write(path, *lines)


def mentions(tree, file, pattern):
    """Tells releases of aiter apart without the tuner's own reading of them."""
    return bool(re.search(pattern, tree.texts(file).get(file, "")))


def tree_with(*shipped, name="tree"):
    """A copy of the stand-in aiter that ships these a4w4 rows."""
    tree = shutil.copytree(standins.AITER_TREE, Path(name).resolve(), dirs_exist_ok=True)
    write(tree / "aiter/configs" / GEMM_TABLE, GEMM_HEADER, *shipped)
    return tree


def source(script, *packages, shell="bash", **variables):
    """The status of sourcing a script where Python finds these packages, aiter's variables then, and what it said."""
    given = {**os.environ, "PYTHONPATH": os.pathsep.join(map(str, packages)), "AITER_TUNER_PYTHON": sys.executable}
    command = [shell, "-c", '. "$1"; echo "STATUS=$?"; env', shell, str(Path(script).absolute())]
    done = subprocess.run(command, env=given | variables, capture_output=True, text=True)
    found = dict(
        line.split("=", 1) for line in done.stdout.splitlines() if line.startswith(("STATUS=", "AITER_CONFIG_"))
    )
    return int(found.pop("STATUS")), found, done.stderr
