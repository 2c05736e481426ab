"""Edge devices, which extract features beside the camera for the server to decide. See docs/guides/edge-devices.md."""
