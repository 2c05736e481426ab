"""The HTTP service."""

from faceroute.api.app import blueprint, create_app

__all__ = ["blueprint", "create_app"]
