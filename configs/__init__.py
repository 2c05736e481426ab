"""Training configs, installed as `faceroute.configs`."""
