"""The Triton MoE that vLLM and SGLang each have of their own, and configure from JSON files."""
