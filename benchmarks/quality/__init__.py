"""Errors of the quality measures."""
