"""Run networks on ONNX Runtime: model files, sessions, graph rewriting and quantization."""

import os

# ONNX Runtime's wheels report usage to their vendor unless this is set before they are first imported.
os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")
