"""The parser of the `multipart` distribution, loaded by its file path.

python-multipart up to 0.0.12, which FastAPI and Gradio applications often have, installs a package of the same name.
`import multipart` would find that package first.
"""

import sys
from importlib.metadata import distribution
from importlib.util import module_from_spec, spec_from_file_location
from types import ModuleType


def _load_module() -> ModuleType:
    spec = spec_from_file_location("faceroute_multipart", str(distribution("multipart").locate_file("multipart.py")))
    assert spec is not None and spec.loader is not None
    module = module_from_spec(spec)
    sys.modules[spec.name] = module
    spec.loader.exec_module(module)
    return module


_module = _load_module()
MultipartError = _module.MultipartError
MultipartSegment = _module.MultipartSegment
PushMultipartParser = _module.PushMultipartParser
