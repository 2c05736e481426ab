"""From a photo's bytes to an aligned face: decoding, detection and alignment."""
