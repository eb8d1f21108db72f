"""Serves nothing, and prints the warps and rows that the loader chooses for each batch size of two layers."""

import json
from argparse import ArgumentParser

from vllm import envs
from vllm.lora.worker_manager import WorkerLoRAManager
from vllm.model_executor.layers.fused_moe import batched_moe, fused_moe

parser = ArgumentParser()
parser.add_argument("--hidden", type=int, default=256)
parser.add_argument("--top", type=int, default=2)
parser.add_argument("--enable-lora", action="store_true")
parser.add_argument("--own-kernel", action="store_true")
args, _ = parser.parse_known_args()

envs.cache_all()
if args.enable_lora:
    WorkerLoRAManager()
load = (batched_moe if args.own_kernel else fused_moe).config_of_a_launch
calls = ((n, m) for n in (96, 64) for m in (*range(1, 200), 70_000, 70_001, 10**7))
chosen = {f"{n}:{m}": load((4, 2 * n, args.hidden), (4, args.hidden, n), args.top, None, m) for n, m in calls}
print(json.dumps({call: [config["num_warps"], config["BLOCK_SIZE_M"]] for call, config in chosen.items()}))
