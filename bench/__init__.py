"""Benchmarks, and the peers that they time lrsfn against."""
