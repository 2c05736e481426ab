"""Latency, throughput and memory. These benchmarks need Linux."""
