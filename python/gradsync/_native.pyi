"""The C API, as cffi builds it from the headers. Every call releases the GIL."""

from typing import Any

ffi: Any
lib: Any
