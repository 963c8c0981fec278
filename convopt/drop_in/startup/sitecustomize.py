"""`convopt exec` puts this folder on PYTHONPATH, so that Python imports this file as it starts.

A program may start a Python of another version, or one without convopt, which is left as it is.
"""

import os
import sys
from importlib import import_module
from importlib.util import find_spec

_folder = os.path.dirname(__file__)  # noqa: PTH120 (Importing pathlib would slow every start.)
sys.path[:] = [entry for entry in sys.path if entry != _folder]

if find_spec("convopt"):
    import_module("convopt").install()
elif find_spec("onnxruntime"):
    sys.stderr.write("convopt: " + sys.executable + " lacks convopt, so it keeps onnxruntime\n")

# This file hides any other of its name, such as Debian's, which must still run.
_this = sys.modules.pop(__name__)
if find_spec(__name__):
    import_module(__name__)
else:
    sys.modules[__name__] = _this
