"""GPT-2 with a KV cache, tensor-parallel. `python -m bench.gpt2` runs it."""
