"""The backend of an unsupported Python: just enough metadata for pip to refuse in its own words."""

import os
import re

__all__ = ["build_wheel", "prepare_metadata_for_build_wheel"]


def prepare_metadata_for_build_wheel(metadata_directory, config_settings=None):
    # type: (str, object) -> str
    with open("pyproject.toml") as file:
        name = re.findall(r'(?m)^name = "(.+)"', file.read())[0]
    folder = name.replace("-", "_") + "-0.dist-info"
    os.mkdir(os.path.join(metadata_directory, folder))
    with open(os.path.join(metadata_directory, folder, "METADATA"), "w") as file:
        file.write("Metadata-Version: 2.1\nName: " + name + "\nVersion: 0\n")
        file.write("Requires-Python: >=3.8\n")
    return folder


def build_wheel(wheel_directory, config_settings=None, metadata_directory=None):
    # type: (str, object, object) -> str
    raise SystemExit("apex-kernels needs Python 3.8 or newer")
