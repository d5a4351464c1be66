"""Looks up PyTorch's private names, which any release may move."""

import functools
import warnings
from typing import Any

import torch


def warn_of_loss(feature: str, cause: object) -> None:
    warnings.warn(
        f"gradsync cannot {feature} under PyTorch {torch.__version__}: {cause}", RuntimeWarning, stacklevel=2
    )


@functools.cache
def private(path: str, feature: str) -> Any:
    """Returns torch.PATH. If there is none, returns None and warns once that the feature is lost."""
    try:
        return functools.reduce(getattr, path.split("."), torch)
    except AttributeError:
        warn_of_loss(feature, f"there is no torch.{path}")
        return None
