"""Runs at the start of every Python under `tracetui record`, so it must parse as Python 2.7 too.

This folder is first on the command's PYTHONPATH: any module in it would shadow one of the user's.
"""

import os
import sys

if sys.hexversion >= 0x03070000:
    try:
        if os.environ.get("TRACETUI_CHECKOUT"):
            __import__("_tracetui_checkout").install()
        __import__("_tracetui_hook").install()
    except Exception as error:
        if sys.stderr:
            sys.stderr.write("tracetui: not recording this process: " + repr(error) + "\n")

_here = os.path.dirname(os.path.abspath(__file__))
sys.path[:] = [entry for entry in sys.path if os.path.abspath(entry) != _here]

# Now for the user's own. If there is none, `site` expects this very ImportError.
_keep_alive = sys.modules.pop("sitecustomize")
__import__("sitecustomize")
