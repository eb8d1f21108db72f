"""The form of each command's words: its --help with examples, and a launch command after --."""

import re
from typing import Any

from typer.core import TyperCommand

LAUNCH = "launch"  # the key of the words after --, in the context's `meta`
_TAKE_LAUNCH = ("tune", "shapes", "coverage")
_EXAMPLES = {
    "tune": (
        "--out tuned -- vllm serve amd/DeepSeek-R1-MXFP4 -tp 8",
        "DeepSeek-R1/config.json --tp 8 --engine vllm --out tuned",
        "server.log --time-budget 10m",
        "bf16:16x2112x7168",
    ),
    "compare": (
        "tuned",
        "tuned --load 'vllm bench serve' -- vllm serve MODEL -tp 8",
        "tuned --figure 'tok/s:' --better higher -- ./my_benchmark.sh",
    ),
    "run": ("tuned -- vllm serve amd/DeepSeek-R1-MXFP4 -tp 8", "tuned --strict --cache /tmp/cache -- ./serve.sh"),
    "verify": ("tuned",),
    "doctor": ("--json",),
    "selftest": ("",),
    "shapes": (
        "--device gfx950 --aiter ../aiter -- sglang serve DeepSeek-R1 --tp 8",
        "server.log",
        "DeepSeek-R1/config.json --tp 8 --out shapes",
    ),
    "coverage": ("tuned -- vllm serve amd/DeepSeek-R1-MXFP4 -tp 8", "server.log", "tuned server.log"),
    "check": ("tuned", "my_tuned_fmoe.csv --fix"),
    "diff": ("old new --markdown",),
    "merge": ("mine.csv theirs.csv --out merged.csv",),
    "export": ("tuned --out cfg_2stages.py", "tuned --upstream ../aiter --name my_model"),
    "deploy": ("tuned",),
    "install-triton": ("tuned", "--undo"),
    "report": ("tuned",),
    "regen": ("job.toml --check",),
    "serve": ("serve.toml",),
    "rollback": ("/var/lib/aiter-tuner", "/var/lib/aiter-tuner --lift"),
}
_GROUPS = {  # of a command with many options, by their parameters' names
    "tune": {
        "For a first run": ("out", "time_budget", "dry_run", "max_tokens", "gpus"),
        "Where the shapes come from": ("op", "live", "aiter", "device"),
        "For a config.json, which does not say how it is served": ("engine", "tp", "ep", "quant"),
        "For a MoE call from a log or a list, which hold only its key": (
            *("gate_mode", "bias", "swiglu_limit", "hidden_pad", "intermediate_pad", "shared_experts", "call"),
        ),
        "The search": ("trials", "family", "space", "aiter_triton", "warm_start", "sampler", "seed", "exhaustive"),
        "Measuring": ("ray", "replay", "routing", "timeout", "warmup", "iters", "err_ratio"),
        "As in aiter's own tuner": ("untuned", "profile_file", "retune_all", "split_k"),
    }
}
_PYTHON_TYPE = re.compile(r" <(list\[\w+\]|\w+)>")
_RANGE = re.compile(r"(; )?[-\d.e]*[<>=]*\bx[<>]=?[-\d.e]+(?=[];])")


class Command(TyperCommand):
    """Lists arguments and options without Python's types and ranges, and ends with examples."""

    def parse_args(self, ctx: Any, args: list[str]) -> list[str]:
        if self.name in _TAKE_LAUNCH and "--" in args:
            ctx.meta[LAUNCH], args = args[args.index("--") + 1 :], args[: args.index("--")]
        return super().parse_args(ctx, args)

    def collect_usage_pieces(self, ctx: Any) -> list[str]:
        return [*super().collect_usage_pieces(ctx), *["[-- LAUNCH COMMAND]"] * (self.name in _TAKE_LAUNCH)]

    def format_options(self, ctx: Any, formatter: Any) -> None:
        params = {param.name: param for param in self.get_params(ctx)}
        arguments = [name for name, param in params.items() if param.param_type_name == "argument"]
        groups = _GROUPS.get(str(self.name), {})
        rest = [name for name in params if not any(name in names for names in (arguments, *groups.values()))]
        for title, names in {"Arguments": arguments, **groups, "Other options" if groups else "Options": rest}.items():
            records = filter(None, (params[name].get_help_record(ctx) for name in names))
            plain = [(_PYTHON_TYPE.sub("", name), _RANGE.sub("", text).removesuffix("[]")) for name, text in records]
            if plain:
                with formatter.section(title):
                    formatter.write_dl(plain)

    def format_epilog(self, ctx: Any, formatter: Any) -> None:
        with formatter.section("Examples"):
            for example in _EXAMPLES[str(self.name)]:
                formatter.write(f"  aiter-tuner {self.name} {example}".rstrip() + "\n")
