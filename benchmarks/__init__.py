"""Measures mkgc's speed and memory, each beside a reference: `python -m benchmarks`."""
