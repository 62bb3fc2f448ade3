"""Matmuls fused with a collective."""
