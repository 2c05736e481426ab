"""Evaluate bundles, and grids of routes, on labelled photos. Serving does not import this package."""
