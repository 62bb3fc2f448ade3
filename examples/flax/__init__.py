"""Trains a small Flax transformer through `jaxcoll.dot_general`: `python -m examples.flax`."""
