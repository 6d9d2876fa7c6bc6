"""`python -m apex_doctor`: the doctor, for when another project has replaced `apex/__init__.py`."""

import os
import sys
from types import ModuleType

if __name__ == "__main__":
    package = sys.modules["apex"] = ModuleType("apex")
    package.__path__ = [os.path.join(os.path.dirname(__file__), "apex")]

    from apex._cli.main import main
    from apex._core.imports import extended_path

    package.__path__ = extended_path(package.__path__, "apex")
    sys.exit(main(["doctor", *sys.argv[1:]]))
