"""Select the routes and treatments for a probe, and decide from the scores."""
