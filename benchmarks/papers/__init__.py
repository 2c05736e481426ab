"""Reproductions of the methods in the source papers."""
