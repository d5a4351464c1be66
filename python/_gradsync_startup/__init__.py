"""The `torch.backends` entry point, which every `import torch` runs, and the settings that Python reads.

This is not part of the gradsync package, since importing that loads NumPy and the C library. Values are
read as src/base/settings.c reads them.
"""

import os

_FLAG_WORDS = ("off", "on", "0", "1", "false", "true", "no", "yes")
_SPACES = " \t\n\v\f\r"


def setting_text(name: str) -> str:
    """The variable's value without the spaces and quotes around it, or "" if it is not set."""
    text = os.environ.get(name, "").strip(_SPACES)
    while len(text) >= 2 and text[0] in "\"'" and text[-1] == text[0]:
        text = text[1:-1].strip(_SPACES)
    return text


def setting_flag(name: str, default: bool = False) -> bool:
    text = setting_text(name)
    if not text:
        return default
    if text.lower() not in _FLAG_WORDS:
        raise ValueError(f'{name}="{text}": expected {", ".join(_FLAG_WORDS[:-1])} or {_FLAG_WORDS[-1]}')
    return _FLAG_WORDS.index(text.lower()) % 2 == 1


def autoload() -> None:
    if setting_flag("GRADSYNC_REPLACE_GLOO"):
        # If the program's own import of gradsync.torch is what imports PyTorch, this returns at once, and
        # that import replaces Gloo when it goes on.
        import gradsync.torch  # noqa: F401
