"""The Megatron-AttentionBackend back end. Nothing outside this folder imports Megatron."""
