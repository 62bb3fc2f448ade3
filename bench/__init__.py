"""Benchmarks, models and examples for jaxcoll. docs/performance.md describes them."""
