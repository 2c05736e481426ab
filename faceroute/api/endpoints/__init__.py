"""The HTTP endpoints, with a Flask blueprint for each area."""
