"""A compiled model as a C library, which needs neither Python nor LLVM."""

from kilnc.exporting.writing import export

__all__ = ["export"]
