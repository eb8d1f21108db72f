"""Asks an engine what it calls: runs the probe in the engine's Python, or inside the real server."""

import hashlib
import json
import os
import shutil
import signal
import tempfile
import time
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from pathlib import Path

from tuner.aiter import jit
from tuner.aiter.tree import LANDMARK, TRITON_CONFIGS, AiterTree
from tuner.core.machine import Device
from tuner.deploy.server import Server
from tuner.ops.registry import operations
from tuner.support.errors import InputError, SetupError
from tuner.support.files import write_text
from tuner.workload import answer_cache
from tuner.workload.answers import Answer, Record, facts_of, lookups, read_answer
from tuner.workload.child import Child, running
from tuner.workload.launch import Launch

_PROBE, _PACKAGE = Path(__file__).with_name("probe"), "aiter_tuner_probe"
_SWITCHES = {"vllm": "VLLM_ROCM_USE_AITER=1", "sglang": "SGLANG_USE_AITER=1"}
_PRIVATE = {"VLLM_NO_USAGE_STATS": "1", "DO_NOT_TRACK": "1", "HF_HUB_DISABLE_TELEMETRY": "1"}
_ON_META = {
    "VLLM_HOST_IP": "127.0.0.1",  # each would otherwise find its address by reaching out
    "SGLANG_HOST_IP": "127.0.0.1",
    "TORCHDYNAMO_DISABLE": "1",
    "TVM_FFI_DISABLE_TORCH_C_DLPACK": "1",
    "AITER_ONLINE_TUNE": "0",
    "OMP_NUM_THREADS": "1",
    "TRITON_INTERPRET": "0",
}
_PLUGIN_GROUPS = {"VLLM_PLUGINS": "vllm.general_plugins", "SGLANG_PLUGINS": "sglang.srt.plugins"}
IDLE_LIMIT_S = 30.0  # without using the CPU
SILENCE_LIMIT_S = 600.0  # without getting further
LIVE_LIMIT_S = 3600.0  # the same for a real server, which loads weights and builds kernels
LIVE_QUIET_S = 10.0  # without a new call once it serves, since SGLang warms up after that
_STOPPING_S = 30.0
_USAGE_END = "]\n"  # argparse lists every flag before it says what is wrong
_LIVE_NOTE = "--live sees only aiter's lookups, and only the batch sizes that the server runs as it starts"


@dataclass(frozen=True)
class Question:
    launch: Launch
    device: Device | None = None  # else the machine's AMD GPU, or a gfx950
    tree: AiterTree | None = None  # else the engine's own
    is_live: bool = False
    variables: Mapping[str, str | None] = field(default_factory=dict)  # over this shell's; None takes one away


@dataclass(frozen=True)
class Staged:
    """These are files to put in place for one question: tables by their variable, and Triton files by their name."""

    tables: Mapping[str, str] = field(default_factory=dict)
    triton: Mapping[str, str] = field(default_factory=dict)
    tree: AiterTree | None = None  # whose other Triton files stay
    modules: Mapping[str, Path] = field(default_factory=dict)  # which only a real server loads


def without_ours(question: Question, directory: Path) -> Question:
    """Returns the question for the server as it is without this directory, even if its env.sh has been sourced."""
    server = Server.found(directory, None, None)
    theirs = {name: tables.value for name, tables in server.users.items() if tables.is_set}
    theirs |= {files.variable: folder for files, folder in server.folders.items() if folder}
    return replace(question, variables={op.variable: theirs.get(op.variable) for op in operations() if op.variable})


def staged_name(variable: str) -> str:
    return f"ours-{variable}.csv"


def ask(question: Question, staged: Staged | None = None, tell: Callable[[str], None] = lambda phase: None) -> Answer:
    """Raises InputError where the command is at fault, and SetupError where the engine could not be followed."""
    launch, staged = question.launch, staged or Staged()
    shell = {name: value for name, value in {**os.environ, **question.variables}.items() if value is not None}
    call = None if question.is_live else launch.engine_call()
    device = question.device and (question.device.gfx, question.device.cu_num)
    asked: dict[str, object] = {
        "device": device,
        "aiter": question.tree and str(question.tree.root),
        "lookups": lookups(),
    }
    if call:
        asked |= {"engine": call.engine, "argv": call.argv}
        probe = hashlib.sha256(b"".join(path.read_bytes() for path in sorted(_PROBE.glob("*.py")))).hexdigest()
        key = answer_cache.key(shell, [asked, call.python, launch, staged.tables, staged.triton, probe])
        if records := answer_cache.load(key):
            return read_answer(records)
    with tempfile.TemporaryDirectory(prefix="aiter-tuner-", ignore_cleanup_errors=True) as name:
        work = Path(name)
        env = {**shell, **_stage(work, staged, asked), **launch.variables, **_PRIVATE, "AITER_LOG_LEVEL": "INFO"}
        env["PYTHONPATH"] = os.pathsep.join(filter(None, (str(work / "site"), env.get("PYTHONPATH"))))
        if call:
            command = [call.python, "-m", _PACKAGE, str(work / "question.json")]
            records = _ask_probe(command, {**env, **_ON_META, "TMPDIR": name}, launch, work, tell)
            answer_cache.store(key, records, work)
        else:
            records = _ask_server(question, _building_apart(env, question.tree, staged), work, tell)
        return read_answer(records)


def _building_apart(env: dict[str, str], tree: AiterTree | None, staged: Staged) -> dict[str, str]:
    """Returns the variables under which a real server has our modules, and builds none into the installed aiter."""
    if not (tree := tree or AiterTree.installed()):
        return env
    installed = jit.installed_directory(tree.root, env)
    made_for = (str(installed), tree.version(), jit.aiter_build(tree.root), jit.rocm_build(), jit.gpu())
    stock = jit.cache_directory() / "live" / jit.short_digest(*made_for)
    directory = stock / jit.short_digest(staged.modules) if staged.tables else stock
    jit.link_modules(directory, {**jit.modules_in(stock), **jit.modules_in(installed), **staged.modules}, installed)
    return {**env, jit.VARIABLE: str(directory), "AITER_REBUILD": "0"}


def _stage(work: Path, staged: Staged, asked: Mapping[str, object]) -> dict[str, str]:
    """Writes all that the child reads, and returns the variables of the tables."""
    (work / "site").mkdir()
    (work / "site" / _PACKAGE).symlink_to(_PROBE)
    (work / "answer").touch()
    if staged.triton and staged.tree:
        shutil.copytree(staged.tree.path(TRITON_CONFIGS), work / "triton", copy_function=os.symlink)
    for name, text in staged.triton.items():
        (work / "triton" / name).unlink(missing_ok=True)
        write_text(work / "triton" / name, text)
    for variable, text in staged.tables.items():
        write_text(work / staged_name(variable), text)
    paths = {"work": str(work), "answer": str(work / "answer"), "triton": str(work / "triton") if staged.triton else ""}
    write_text(work / "question.json", json.dumps({**asked, **paths}))
    return {variable: str(work / staged_name(variable)) for variable in staged.tables}


def _ask_probe(
    command: list[str], env: Mapping[str, str], launch: Launch, work: Path, tell: Callable[[str], None]
) -> list[Record]:
    with running(command, env, launch, work, 0) as child:
        used, used_at, checked_at = 0.0, time.monotonic(), 0.0
        while child.process.poll() is None:
            for record in child.listen():
                if "progress" in record:
                    tell(record["progress"])
            if (now := time.monotonic()) > checked_at + 1:
                checked_at, seconds = now, child.cpu_seconds()
                used, used_at = (seconds, now) if abs(seconds - used) > 0.1 else (used, used_at)
            if now > used_at + IDLE_LIMIT_S or now > child.heard + SILENCE_LIMIT_S:
                raise SetupError(_failure(child, f"hangs {_when(child)}, and was stopped", child.said()))
        child.listen()
    facts = facts_of(child.records)
    if facts.get("failure") == "flags":
        raise InputError(
            f"{facts['engine']} does not start with this command:\n{child.said().rpartition(_USAGE_END)[2]}"
        )
    if facts.get("failure") == "switch":
        raise InputError(
            f"aiter is switched off, so this server reads no table. Put {facts['cause']} before the command"
        )
    if facts.get("failure") == "import":
        raise InputError(_failure(child, f"does not import in {command[0]}", facts["cause"], may_run_live=False))
    if "failure" in facts:
        raise InputError(_failure(child, f"fails {_when(child)}", facts["cause"]))
    if "read" not in facts:
        code = child.process.returncode
        end = signal.strsignal(-code) if code < 0 else f"status {code}"
        raise SetupError(_failure(child, f"ended {_when(child)} ({end})", child.said()))
    return child.records


def _when(child: Child) -> str:
    return f"at this point: {facts_of(child.records).get('progress', 'starting')}"


def _failure(child: Child, what: str, cause: str, may_run_live: bool = True) -> str:
    facts = facts_of(child.records)
    root = Path(facts.get("aiter_root") or "/nowhere")
    aiter = f"aiter {AiterTree(root).version()}" if (root / LANDMARK).is_file() else "no aiter (--aiter DIR names one)"
    version = facts["version"] if facts.get("engine_root") else "(not installed)"
    who = f"{facts['engine']} {version}, with {aiter}," if facts else "the engine"
    advice = ["If the server itself starts with this command, --live records it as it runs."] * may_run_live
    return "\n".join([f"{who} {what}", cause.strip()[:2000], *advice])


def _ask_server(question: Question, env: dict[str, str], work: Path, tell: Callable[[str], None]) -> list[Record]:
    """Starts the real command with our plugin, and stops it once it serves and makes no new calls."""
    entry = f"aiter_tuner = {_PACKAGE}.plugin:register\n"
    write_text(work / f"site/{_PACKAGE}-1.dist-info/METADATA", f"Metadata-Version: 2.1\nName: {_PACKAGE}\nVersion: 1\n")
    write_text(
        work / f"site/{_PACKAGE}-1.dist-info/entry_points.txt",
        "".join(f"[{group}]\n{entry}" for group in _PLUGIN_GROUPS.values()),
    )
    env |= {name: f"{env[name]},aiter_tuner" for name in _PLUGIN_GROUPS if env.get(name)}
    env |= {"AITER_TUNER_QUESTION": str(work / "question.json")}
    if question.tree:
        env["PYTHONPATH"] += f"{os.pathsep}{question.tree.root}"
    launch = question.launch
    with running([launch.program(), *launch.words[1:]], env, launch, work, _STOPPING_S) as child:
        while child.process.poll() is None or child.members():
            child.listen()
            calls, quiet = sum("seen" in record for record in child.records), time.monotonic() - child.heard
            tell(f"the server is starting, {calls} calls so far")
            if quiet > LIVE_QUIET_S and any("is_serving" in record for record in child.records):
                break
            if quiet > LIVE_LIMIT_S:
                raise SetupError(f"the server did not get further for an hour, and was stopped:\n{child.said()}")
            if child.process.poll() is not None:
                time.sleep(0.1)
    child.listen()
    facts = facts_of(child.records)
    if "is_serving" not in facts:
        cause = "ended before it served" if facts else "started no vLLM or SGLang that loaded our plugin"
        raise SetupError(f"the command {cause} (status {child.process.returncode}):\n{child.said()}")
    if "seen" not in facts:
        switch = _SWITCHES.get(facts["engine"])
        raise InputError(f"the server started, and aiter looked nothing up. It is switched on by {switch}")
    device = question.device or Device("gfx950", 256)
    return [{"gfx": device.gfx, "cu_num": device.cu_num, "note": _LIVE_NOTE}, *child.records]
