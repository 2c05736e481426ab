"""Scripts that overwrite the weights and bundles shipped in the package."""
