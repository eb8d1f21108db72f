"""Serves nothing, and prints the warps and rows that the loader chooses for each batch size of two layers."""

import json

from vllm.model_executor.layers.fused_moe.fused_moe import try_get_optimal_moe_config as load

batches = (*range(1, 200), 70_000, 70_001, 10**7)
chosen = {f"{n}:{m}": load((4, 2 * n, 128), (4, 128, n), 2, None, m) for n in (64, 96) for m in batches}
print(json.dumps({call: [config["num_warps"], config["BLOCK_SIZE_M"]] for call, config in chosen.items()}))
