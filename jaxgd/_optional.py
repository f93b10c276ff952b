"""Imports of the optional dependencies."""

import importlib
from typing import Any


def require(module: str, package: str, extra: str) -> Any:
    try:
        return importlib.import_module(module)
    except ModuleNotFoundError as error:
        raise ModuleNotFoundError(
            f"This needs jaxgd's `{extra}` extra: run `pip install {package}`."
        ) from error
