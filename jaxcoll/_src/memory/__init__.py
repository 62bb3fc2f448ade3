"""Symmetric buffers, one-sided ops and messages."""
