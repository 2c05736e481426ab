"""Benchmarks, and the scripts that build the shipped weights and bundles. Run `python -m benchmarks --help`."""
