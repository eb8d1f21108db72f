"""The fused MoE."""
