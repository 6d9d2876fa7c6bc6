"""The build backend of every distribution in this repository. CONTRIBUTING.md explains it.

This file and `too_old.py` also run on the Pythons that we do not support.
"""

import os
import sys

if tuple(sys.version_info) >= (3, 8):
    # The backend compiles with the core of its own checkout, never with an installed one.
    sys.path.insert(0, os.path.abspath(os.path.join(__file__, "../../packages/apex-core/src")))
    from apex_build.backend import *  # noqa: F403

    del sys.path[0]
else:
    from apex_build.too_old import *  # noqa: F403
