"""Apex's contributed modules. Several families install into this package."""

from apex._core import imports as _imports

__path__ = _imports.extended_path(__path__, __name__)
__getattr__ = _imports.lazy_submodules(__name__)
