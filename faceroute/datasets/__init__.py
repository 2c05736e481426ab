"""Readers of user data: photo directories and CSV files, pair lists, subject lists and score files."""
