"""Keeps NVIDIA Apex's `python setup.py install --cuda_ext` working, from any folder.

The build itself is in packages/apex-core/hook, where pip finds it without this file.
"""

import os
import sys

if __name__ == "__main__":
    if tuple(sys.version_info) < (3, 8):
        sys.exit("apex-kernels needs Python 3.8 or newer")
    sys.path.insert(0, os.path.abspath(os.path.join(__file__, "..", "packages/apex-core/hook")))
    from apex_build.setup_script import main

    main(sys.argv[1:])
