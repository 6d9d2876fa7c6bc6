"""Finds the build backend, at the top of the repository or embedded in an sdist. Generated."""

import os
import sys

here = os.path.dirname(os.path.abspath(__file__))
top = "embedded" if os.path.exists(os.path.join(here, "PKG-INFO")) else "../.."
sys.path.insert(0, os.path.normpath(os.path.join(here, top)))

from apex_build import *  # noqa: E402, F403
