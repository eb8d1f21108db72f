"""Makes .venv for this checkout: python3 scripts/make_venv.py [EXTRA...]

Where the calling Python has torch, .venv sees that Python's packages, and its torch, Triton and aiter stay as they
are. pip alone would put PyPI's Triton over ROCm's, whose distribution has another name.
"""

import re
import site
import subprocess
import sys
import venv
from importlib.util import find_spec
from pathlib import Path

ROOT = Path(__file__).resolve().parents[1]
VENV = ROOT / ".venv"
TESTED_TORCH, TRITON = "torch==2.13.0", "triton>=3.6"


def in_venv(*args: str) -> str:
    return subprocess.run([VENV / "bin/python", *args], check=True, stdout=subprocess.PIPE, text=True).stdout


def install(*args: str) -> None:
    in_venv("-m", "pip", "install", "--quiet", "--disable-pip-version-check", *args)


def venv_has(module: str) -> bool:
    return in_venv("-c", f"import importlib.util as u; print(bool(u.find_spec({module!r})))").strip() == "True"


def requirements(extras: list[str]) -> list[str]:
    listed = in_venv("-c", "import importlib.metadata as m; print(*m.requires('aiter-tuner'), sep='\\n')")
    parts = (line.partition(";") for line in listed.splitlines())
    return [name for name, _, marker in parts if not marker or re.findall(r"\w+", marker)[-1] in extras]


def main(extras: list[str]) -> None:
    if not (VENV / "bin/pip").exists():
        venv.create(VENV, with_pip=True, symlinks=True)
    if find_spec("torch") and Path(sys.prefix).resolve() != VENV:
        # Not --system-site-packages, which passes over the virtual environment of AMD's containers.
        inherited = site.getsitepackages()
        if site.ENABLE_USER_SITE:
            inherited.append(site.getusersitepackages())
        lines = "".join(f"import site; site.addsitedir({directory!r})\n" for directory in inherited)
        (next(VENV.glob("lib/python*/site-packages")) / "inherited.pth").write_text(lines)
    present = [module for module in ("torch", "triton") if venv_has(module)]
    if "torch" not in present and Path("/dev/kfd").exists():
        sys.exit("This machine has an AMD GPU and no torch. Work in AMD's container, or install ROCm's torch first.")

    print(f"Installing into {VENV}" + (f", beside the {' and '.join(present)} already here" if present else ""))
    install("--no-deps", "--editable", str(ROOT))
    install(*requirements(extras), *([] if "torch" in present else [TESTED_TORCH]))
    if not venv_has("triton") and not Path("/dev/kfd").exists():  # a torch for the CPU comes without it
        install(TRITON)


if __name__ == "__main__":
    try:
        main(sys.argv[1:])
    except subprocess.CalledProcessError:
        sys.exit("The set-up failed; the cause is above.")
