"""Face quality: the quality vector, the gate that requests a retake, and the liveness check."""
