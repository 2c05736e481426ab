"""Tracking in video, and edge devices."""
