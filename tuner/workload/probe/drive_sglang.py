"""Takes SGLang from its command line through its steps. The decode steps are those that it captures as graphs."""

import sys
from collections.abc import Callable
from contextlib import suppress
from types import SimpleNamespace
from typing import Any

import torch

from . import hub
from .absent import Placeholder
from .driver import SwitchedOff, follow, parallelism, powers_of_two, prefill_sizes, prompts_in
from .hooks import after_import, returning
from .recorder import Recorder, brief

_LARGEST_EAGER = 512  # requests in a decode step, where no graphs say


class _Built(Exception):
    """Ends the scheduler's start-up before it captures its graphs."""


def run(recorder: Recorder, argv: list[str]) -> None:
    args = _configure(recorder, argv)
    from sglang.srt.model_executor.forward_batch_info import ForwardMode
    from sglang.srt.model_executor.runner.eager_runner import EagerRunner
    from sglang.srt.model_executor.runner_backend.full_cuda_graph_backend import FullCudaGraphBackend
    from sglang.srt.runtime_context import get_lora, get_parallel, get_schedule

    recorder.say(progress="building the model")
    scheduler = _build(args)
    from sglang.srt.managers.scheduler import Scheduler

    parallel, runner = get_parallel(), scheduler.tp_worker.model_runner
    recorder.say(
        model=scheduler.model_config.model_path,
        architecture=scheduler.model_config.hf_config.architectures[0],
        has_lora=bool(get_lora().enable_lora),
        ranks=parallelism(TP=parallel.tp_size, DP=parallel.attn_dp_size, EP=parallel.moe_ep_size, PP=parallel.pp_size),
    )
    follow(recorder, runner.model)
    drafts = scheduler.draft_worker._draft_model_runners() if scheduler.draft_worker else ()
    for draft in drafts:
        follow(recorder, draft.model, "draft")
    if drafts:
        recorder.note("the draft model is followed only in the decode steps that have graphs")
    for name in (name for name in dir(runner.attn_backend) if name.startswith("init_forward_metadata")):
        setattr(runner.attn_backend, name, _past_failure(recorder, getattr(runner.attn_backend, name)))

    width = runner.decode_num_tokens_per_req() if runner.spec_algorithm.is_speculative() else 1
    graphs: set[tuple[int, int, object]] = set()

    def capture_one(backend: object, key: Any, forward: Callable[[], object], *args: Any, **kwargs: Any) -> None:
        """The model and its draft each have a back end. Graphs that differ only in their logits run once."""
        if (graph := (id(backend), key.size, key.attention_variant)) not in graphs:
            graphs.add(graph)
            with recorder.step(key.size * width, is_decode=True, part=id(backend)):
                forward()

    FullCudaGraphBackend.capture_one = capture_one
    try:
        Scheduler.init_all_cuda_graphs(scheduler)
    except Exception as error:
        recorder.note(f"the capture of its graphs ended early, so further calls are unknown: {brief(error)}")

    eager = EagerRunner(runner)
    with torch.inference_mode():
        for size in () if graphs else powers_of_two(min(runner.max_running_requests, _LARGEST_EAGER)):
            with recorder.step(size * width, is_decode=True):
                eager._dummy_run(size, buffers=eager._alloc_dummy_decode_buffers(size, num_tokens_per_req=width))
        chunk = get_schedule().chunked_prefill_size
        for tokens in prefill_sizes(chunk if chunk and chunk > 0 else get_schedule().max_prefill_tokens):
            with recorder.step(tokens, is_decode=False):
                length = tokens // (count := prompts_in(tokens, runner.max_running_requests))
                buffers = eager._alloc_dummy_decode_buffers(
                    count, num_tokens_per_req=length, allocate_logits_buffer=False
                )
                eager._dummy_run(
                    count, forward_mode_override=ForwardMode.EXTEND, extend_num_tokens_per_req=length, buffers=buffers
                )


def _past_failure(recorder: Recorder, prepare: Callable[..., object]) -> Callable[..., object]:
    """Without its metadata attention fails too, and the other layers still run."""

    def prepared(*args: Any, **kwargs: Any) -> object:
        try:
            return prepare(*args, **kwargs)
        except Exception as error:
            recorder.note(f"attention could not be prepared: {brief(error)}")
            return None

    return prepared


def _configure(recorder: Recorder, argv: list[str]) -> Any:
    def build_nothing(jit: Any) -> None:
        jit.load_jit = jit.compile.load_jit = lambda name, *args, **kwargs: Placeholder(
            f"sglang.{name}", recorder.launched
        )

    def know_the_memory(device: Any) -> None:
        device.get_amdgpu_memory_capacity = returning(torch.cuda.mem_get_info()[1] >> 20)

    after_import("sglang.kernels.jit.utils", build_nothing)
    after_import("sglang.srt.utils.device", know_the_memory)
    from sglang.srt.environ import envs
    from sglang.srt.plugins import load_plugins
    from sglang.srt.runtime_context import SpawnRanks, publish
    from sglang.srt.server_args import prepare_server_args

    load_plugins()
    named = ["--model-path", *argv] if argv and not argv[0].startswith("-") else argv
    args = prepare_server_args([*named, "--load-format=dummy", "--skip-tokenizer-init"])
    if not envs.SGLANG_USE_AITER.get():
        raise SwitchedOff("SGLANG_USE_AITER=1")
    hub.run_remote_code(args.trust_remote_code)
    args.resolve_once()
    publish(args, role="scheduler", ranks=SpawnRanks(world_rank=0, gpu_id=0))
    return args


def _build(args: Any) -> Any:
    unused = "sglang.srt.managers.multimodal_processor"  # it needs the libraries for images, video and sound
    sys.modules[unused] = Placeholder(unused, returning(None))  # type: ignore[assignment]
    from sglang.srt.distributed import bootstrap, parallel_state
    from sglang.srt.managers.scheduler import Scheduler
    from sglang.srt.model_loader import loader

    class Unconnected(Scheduler):  # type: ignore[misc]
        init_soft_watchdog = init_metrics_collector = init_ipc_channels = returning(None)
        init_idle_sleeper = init_tokenizer = returning(None)

        def init_all_cuda_graphs(self) -> None:
            raise _Built

    start_group = parallel_state.GroupCoordinator.__init__

    def plain_group(group: object, *args: Any, **kwargs: Any) -> None:
        """Leaves out RCCL, the custom all-reduces and shared memory."""
        start_group(
            group, *args, **{name: False if name.startswith("use_") else value for name, value in kwargs.items()}
        )

    parallel_state.GroupCoordinator.__init__ = plain_group
    loader.initialize_dummy_weights = returning(None)
    bootstrap.init_parallel_runtime = lambda server_args, **others: bootstrap._init_parallel_groups(
        backend="fake", dist_init_method="", server_args=server_args, gpu_id=0
    )
    scheduler = Unconnected.__new__(Unconnected)
    with suppress(_Built):
        Scheduler.__init__(scheduler, args, SimpleNamespace(nccl_port=0))
    return scheduler
