"""Import optional dependencies."""

from importlib import import_module
from typing import Any


def import_extra(module_name: str, extra: str) -> Any:
    """Import a module, or raise a ValueError that names the extra to install.

    Args:
        module_name: The module to import.
        extra: The extra of this package that provides it.

    Returns:
        The module.
    """
    try:
        return import_module(module_name)
    except ImportError:
        raise ValueError(f'{extra} files need an extra: pip install "rfcn3000[{extra}]"') from None
