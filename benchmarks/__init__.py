"""Benchmarks. docs/performance.md has their methods and their results."""
