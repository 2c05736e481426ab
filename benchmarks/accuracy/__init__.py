"""Error rates of verification and liveness detection."""
