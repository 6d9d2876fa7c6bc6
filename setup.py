"""Keeps NVIDIA Apex's `python setup.py install --cuda_ext` working, from any folder.

The build itself is in apex_build, where pip finds it without this file.
"""

import os
import sys

if __name__ == "__main__":
    if tuple(sys.version_info) < (3, 8):
        sys.exit("apex-kernels needs Python 3.8 or newer")
    sys.path.insert(0, os.path.dirname(os.path.abspath(__file__)))
    from apex_build.setup_script import main

    main(sys.argv[1:])
