"""Benchmarks and the soak. docs/performance.md has the method."""
