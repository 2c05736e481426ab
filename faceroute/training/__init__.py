"""Train a bundle on labelled photos. Serving does not import this package."""
