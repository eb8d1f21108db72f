"""Has the names by which we call vLLM's Triton MoE, with torch and a made-up clock behind them."""
