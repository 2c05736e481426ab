"""The built-in descriptors. `contracts.Descriptor` documents `describe` and `models`."""
