"""Accuracy, scaling and durability of galleries."""
