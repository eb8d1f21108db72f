"""Takes ATOM from its command line through its steps."""

import sys
from contextlib import suppress
from types import SimpleNamespace
from typing import Any

import torch

from . import hub
from .absent import Placeholder
from .driver import beyond_graphs, follow, parallelism, prefill_sizes, prompts_in
from .hooks import after_import, returning
from .recorder import Recorder


class _Configured(Exception):
    """Ends the server's start-up before it starts its processes."""


def run(recorder: Recorder, argv: list[str]) -> None:
    config = _configure(argv)
    tp, dp = config.tensor_parallel_size, config.parallel_config.data_parallel_size
    recorder.say(
        model=config.model,
        architecture=config.hf_config.architectures[0],
        ranks=parallelism(TP=tp, DP=dp, EP=tp * dp if config.enable_expert_parallel else 1),
    )
    recorder.say(progress="building the model")
    graphs = () if config.enforce_eager else config.compilation_config.cudagraph_capture_sizes or ()
    runner = _build(config)
    follow(recorder, runner.model)
    if hasattr(runner, "drafter"):
        follow(recorder, runner.drafter.model, "draft")

    width = runner.num_spec_tokens + 1
    requests = min(config.max_num_seqs, config.max_num_batched_tokens // width)
    graphs = sorted(size for size in graphs if size <= requests)
    for size in (*graphs, *beyond_graphs(graphs, requests)):
        with recorder.step(size * width, is_decode=True):
            _step(runner, [width] * size, is_decode=True)
    for tokens in prefill_sizes(config.max_num_batched_tokens):
        length = min(tokens // prompts_in(tokens, config.max_num_seqs), config.max_model_len)
        whole, rest = divmod(tokens, length)
        with recorder.step(tokens, is_decode=False):
            _step(runner, [length] * whole + [rest] * bool(rest), is_decode=False)


def _configure(argv: list[str]) -> Any:
    from atom.entrypoints.openai import api_server
    from atom.model_engine import engine_core_mgr, llm_engine

    found = []

    def stop(config: object, *args: object, **kwargs: object) -> None:
        found.append(config)
        raise _Configured

    def no_tokenizer(model: str, trust_remote_code: bool) -> object:
        hub.run_remote_code(trust_remote_code)
        return SimpleNamespace(bos_token_id=0, eos_token_id=1)

    engine_core_mgr.launch_engine_core = stop
    engine_core_mgr.zmq = Placeholder("zmq", returning(None))
    llm_engine.InputOutputProcessor.__init__ = returning(None)
    api_server._load_tokenizer = no_tokenizer
    api_server.load_custom_message_encoder = returning(None)
    sys.argv = ["atom.entrypoints.openai_server", *argv, "--load_dummy"]
    with suppress(_Configured):
        api_server.main()
    return found[0]


def _build(config: Any) -> Any:
    from aiter.dist import parallel_state
    from aiter.dist.device_communicators import communicator_pynccl, quick_all_reduce
    from aiter.ops import communication
    from atom.model_engine.model_runner import ModelRunner

    rccl = Placeholder("rccl", returning(None))
    vars(rccl)["disabled"] = False
    communicator_pynccl.PyNcclCommunicator, quick_all_reduce.QuickAllReduce = returning(rccl), returning(None)
    communication.set_custom_all_reduce = returning(None)
    parallel_state.set_custom_all_reduce(False)
    after_import(
        "aiter.dist.shm_broadcast",
        lambda module: setattr(module.MessageQueue, "create_from_process_group", returning(None)),
    )
    parallel_state.in_the_same_node_as = lambda group, source_rank=0: [True] * group.size()
    parallel_state.GroupCoordinator._all_gather_out_place = lambda group, x, dim=0: torch.cat(
        [x] * group.world_size, dim
    )
    ModelRunner._maybe_warmup = returning(None)
    config.enforce_eager, config.compilation_config.level = True, 0
    runner = ModelRunner(0, config)
    runner.allocate_kv_cache(runner.get_num_blocks()["num_kvcache_blocks"])
    return runner


def _step(runner: Any, lengths: list[int], is_decode: bool) -> None:
    from atom.model_engine.scheduler import ScheduledBatch
    from atom.model_engine.sequence import Sequence, SequenceType

    sequences = [Sequence([0] * length, block_size=runner.block_size) for length in lengths]
    for sequence in sequences:
        sequence.type = SequenceType.DECODE if is_decode else SequenceType.PREFILL
        sequence.block_table = [0] * -(-sequence.num_tokens // runner.block_size)
    phase = "decode" if is_decode else "prefill"
    batch = ScheduledBatch(
        seqs={sequence.id: sequence for sequence in sequences},
        num_scheduled_tokens=lengths,
        total_tokens_num=sum(lengths),
        total_seqs_num=len(lengths),
        num_spec_step=runner.num_spec_tokens * is_decode,
        **{f"total_tokens_num_{phase}": sum(lengths), f"total_seqs_num_{phase}": len(lengths)},
    )
    with torch.inference_mode():
        runner.tokenID_processor.clean()
        runner.forward(batch)
