"""Shortens the start: some dependencies import far more than mkgc uses."""

import sys
from collections.abc import Iterator
from contextlib import contextmanager


@contextmanager
def defer_imports_of(*module_names: str) -> Iterator[None]:
    """Within the block, the import statements of the named modules are lazy (PEP 810)."""
    mode, import_filter = sys.get_lazy_imports(), sys.get_lazy_imports_filter()
    sys.set_lazy_imports_filter(lambda importer, *_: importer in module_names)
    sys.set_lazy_imports("all")
    try:
        yield
    finally:
        sys.set_lazy_imports(mode)
        sys.set_lazy_imports_filter(import_filter)


@contextmanager
def hide_module(name: str) -> Iterator[None]:
    """Within the block, importing `name` raises ImportError, unless it is already imported."""
    sys.modules.setdefault(name, None)  # type: ignore[arg-type]
    try:
        yield
    finally:
        if sys.modules[name] is None:
            del sys.modules[name]
