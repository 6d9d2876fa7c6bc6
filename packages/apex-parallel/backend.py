"""Finds the build hook in core: beside this folder, or embedded in an sdist. Generated."""

import os
import sys

for parent in ("..", "."):
    sys.path.insert(0, os.path.abspath(os.path.join(__file__, "..", parent, "apex-core", "hook")))

from apex_build import *  # noqa: E402, F403
