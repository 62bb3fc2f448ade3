"""Runs a Llama checkpoint with 8-bit weights, tensor-parallel: `python -m examples.llama`."""
