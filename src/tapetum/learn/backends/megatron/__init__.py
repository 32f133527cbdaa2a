"""The Megatron-Core back end. Nothing outside this folder imports Megatron."""
