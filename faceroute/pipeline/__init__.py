"""From an image or a clip to a probe, and from a probe and a reference to scores."""
