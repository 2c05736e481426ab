"""Distil a large teacher network into the small network. Only this package needs PyTorch."""
