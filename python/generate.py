"""Writes the source of the extension module from the public headers: generate.py HEADER OUTPUT."""

import re
import sys
from pathlib import Path

import cffi

# What tensor.h takes from DLPack. Each "..." is filled in by the C compiler.
TENSOR = """
typedef struct { int device_type; int device_id; ...; } DLDevice;
typedef struct { uint8_t code; uint8_t bits; uint16_t lanes; ...; } DLDataType;
typedef struct {
    void *data; DLDevice device; int ndim; DLDataType dtype; int64_t *shape; int64_t *strides;
    uint64_t byte_offset; ...;
} gsync_tensor;
"""

# DLPack 1's capsule, which older releases of its header lack.
VERSIONED_TENSOR = """
struct versioned_tensor {
    uint32_t major, minor; void *context; void *deleter; uint64_t flags; gsync_tensor tensor;
};
"""

CALLBACKS = """
extern "Python" {
    bool check_signals(void *);
    gsync_status store_set(void *, const char *, const void *, size_t);
    gsync_status store_get(void *, const char *, void *, size_t, size_t *);
    void show_gathered(void *, const gsync_gathered *);
}
"""


def declarations(header: Path, seen: set[Path]) -> str:
    """The header and those it includes, without the preprocessor lines that cffi cannot read."""
    if header in seen:
        return ""
    seen.add(header)
    if header.name == "tensor.h":
        return TENSOR
    text = re.sub(r"/\*.*?\*/|\\\n", "", header.read_text(), flags=re.DOTALL)
    lines = []
    for line in text.splitlines():
        if included := re.match(r'#include "(.+)"', line):
            lines.append(declarations(header.parent / included[1], seen))
        elif number := re.match(r"#define (GSYNC_\w+) \(?(-?\d+)\)?\s*$", line):
            lines.append(f"#define {number[1]} {number[2]}")
        elif not line.startswith("#"):
            lines.append(line.replace("GSYNC_API", ""))
    return "\n".join(lines)


def main(header: str, output: str) -> None:
    ffi = cffi.FFI()
    ffi.cdef(declarations(Path(header), set()) + VERSIONED_TENSOR + CALLBACKS)
    ffi.set_source("gradsync._native", "#include <gradsync.h>\n" + VERSIONED_TENSOR)
    ffi.emit_c_code(output)


if __name__ == "__main__":
    main(*sys.argv[1:])
