"""The gallery of enrolled subjects. `Gallery` is a facade over five services, which share a `Store`."""
