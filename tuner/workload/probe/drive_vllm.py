"""Takes vLLM from its command line through its steps."""

from typing import Any

import torch

from . import hub, meta
from .driver import SwitchedOff, beyond_graphs, follow, parallelism, prefill_sizes, prompts_in
from .hooks import after_import, returning
from .recorder import Recorder, brief


class Communicator:
    """These are collectives that give only the right sizes."""

    def __init__(self, cpu_group: Any, use_all2all: bool = False, **others: object) -> None:
        from vllm.distributed.device_communicators.all2all import AgRsAll2AllManager

        self._ranks = cpu_group.size()
        self.all2all_manager = AgRsAll2AllManager(cpu_group) if use_all2all else None

    def __getattr__(self, name: str) -> Any:
        return getattr(self.all2all_manager, name) if "dispatch" in name or "combine" in name else None

    prepare_communication_buffer_for_model = get_symmetric_memory_buffer = send = returning(None)

    def all_reduce(self, x: torch.Tensor) -> torch.Tensor:
        return torch.empty_like(x)

    def all_gather(self, x: torch.Tensor, dim: int = -1) -> torch.Tensor:
        return torch.cat([x] * self._ranks, dim)

    def all_gatherv(self, x: Any, dim: int = 0, sizes: object = None) -> Any:
        return [self.all_gather(each, dim) for each in x] if isinstance(x, list) else self.all_gather(x, dim)

    def gather(self, x: torch.Tensor, dst: int = 0, dim: int = -1) -> torch.Tensor:
        return self.all_gather(x, dim)

    def reduce_scatter(self, x: torch.Tensor, dim: int = -1, sizes: object = None) -> torch.Tensor:
        return x.chunk(self._ranks, dim)[0].contiguous()

    reduce_scatterv = reduce_scatter

    def reduce_scatterv_into_output(self, x: torch.Tensor, output: torch.Tensor, *args: Any, **kwargs: Any) -> Any:
        return output


def run(recorder: Recorder, argv: list[str]) -> None:
    config = _configure(recorder, argv)
    parallel, scheduler = config.parallel_config, config.scheduler_config
    ep = parallel.world_size_across_dp if parallel.enable_expert_parallel else 1
    recorder.say(
        model=config.model_config.model,
        architecture=config.model_config.architecture,
        ranks=parallelism(
            TP=parallel.tensor_parallel_size, DP=parallel.data_parallel_size, EP=ep, PP=parallel.pipeline_parallel_size
        ),
    )
    recorder.say(progress="building the model")
    runner, attends = _build(recorder, config)
    follow(recorder, runner.model)
    if isinstance(draft := getattr(runner.speculator, "model", None), torch.nn.Module):
        follow(recorder, draft, "draft")

    width, compilation = runner.decode_query_len, config.compilation_config
    requests = min(scheduler.max_num_seqs, scheduler.max_num_batched_tokens // width)
    graphs = {-(-tokens // width) for tokens in compilation.cudagraph_capture_sizes or ()}
    graphs = {size for size in compilation.decode_cudagraph_capture_request_sizes or graphs if size <= requests}
    for size in (*sorted(graphs), *beyond_graphs(graphs, requests)):
        with recorder.step(size * width, is_decode=True):
            _step(config, runner, size * width, attends, is_decode=True)
    for tokens in prefill_sizes(scheduler.max_num_batched_tokens):
        # It would otherwise give each request one token.
        runner.max_num_reqs = max(prompts_in(tokens, scheduler.max_num_seqs), -(-tokens // runner.max_model_len))
        with recorder.step(tokens, is_decode=False):
            _step(config, runner, tokens, attends, is_decode=False)


def _configure(recorder: Recorder, argv: list[str]) -> Any:
    # Each would otherwise inspect the model's class in a process that pretends nothing.
    after_import(
        "vllm.model_executor.models.registry", lambda module: setattr(module, "_run_in_subprocess", lambda f: f())
    )
    from vllm import envs
    from vllm.engine.arg_utils import AsyncEngineArgs
    from vllm.entrypoints.common.cli_args import make_arg_parser
    from vllm.platforms import current_platform
    from vllm.usage.usage_lib import UsageContext
    from vllm.utils.argparse_utils import FlexibleArgumentParser

    platform: Any = type(current_platform)
    platform.device_count = staticmethod(torch.cuda.device_count)
    platform.get_device_communicator_cls = staticmethod(returning(f"{__name__}.Communicator"))
    platform.get_accelerator_view_from_cpu_tensor = staticmethod(lambda tensor: tensor.to(meta.META))

    parser = FlexibleArgumentParser(prog="vllm")
    make_arg_parser(parser.add_subparsers().add_parser("serve", usage="vllm serve [model_tag] [options]"))
    args = parser.parse_args(["serve", *argv])
    if not envs.VLLM_ROCM_USE_AITER:
        raise SwitchedOff("VLLM_ROCM_USE_AITER=1")
    hub.run_remote_code(args.trust_remote_code)
    args.model = args.model_tag or args.model
    args.load_format, args.skip_tokenizer_init, args.language_model_only = "dummy", True, True
    args.kv_transfer_config = args.kv_events_config = args.otlp_traces_endpoint = None
    if args.enable_lora:
        recorder.note("it was asked without LoRA, whose adapters have no weights here, so their calls are unknown")
        recorder.say(has_lora=True)
        args.enable_lora = False
    args.model_loader_extra_config, args.distributed_executor_backend = {}, "mp"
    config = AsyncEngineArgs.from_cli_args(args).create_engine_config(UsageContext.OPENAI_API_SERVER)
    # Only now, since other defaults follow from it.
    config.compilation_config.mode = type(config.compilation_config.mode).NONE
    config.load_config.device = "meta"
    config.cache_config.enable_extensible_kv_cache = False
    return config


def _build(recorder: Recorder, config: Any) -> tuple[Any, bool]:
    """Returns the model runner, and whether its attention can run."""
    from vllm.distributed import parallel_state
    from vllm.distributed.device_communicators.shm_broadcast import MessageQueue
    from vllm.v1.engine.core import EngineCore
    from vllm.v1.executor.uniproc_executor import UniProcExecutor
    from vllm.v1.worker.gpu_worker import Worker

    parallel_state.cpu_all_reduce_ = lambda tensor, group, *others: meta.all_alike(tensor, group)
    parallel_state._node_count = returning(1)
    parallel_state.in_the_same_node_as = lambda group, source_rank=0: [True] * group.size()
    MessageQueue.create_from_process_group = returning(None)
    UniProcExecutor.compile_or_warm_up_model = returning([])
    Worker.determine_available_memory = returning(torch.cuda.mem_get_info()[1])
    core = EngineCore.__new__(EngineCore)
    core.vllm_config, core.model_executor = config, UniProcExecutor(config)
    runner = core.model_executor.driver_worker.worker.model_runner
    try:
        core._initialize_kv_caches(config)
    except Exception as error:
        recorder.note(f"attention is skipped, so its calls are unknown: {brief(error)}")
        return runner, False
    return runner, True


def _step(config: Any, runner: Any, tokens: int, attends: bool, is_decode: bool) -> None:
    from vllm.config import set_current_vllm_config

    with torch.inference_mode(), set_current_vllm_config(config):
        every, sampled = runner._dummy_run(
            tokens, uniform_decode=is_decode, skip_eplb=True, skip_attn=not attends, is_profile=not attends
        )
        if every is not None and not runner.is_pooling_model:
            runner.model.compute_logits(every if is_decode else sampled)
