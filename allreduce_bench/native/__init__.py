"""The optional C extension. Use `extension` only where `AVAILABLE` is true."""

try:
    from allreduce_bench.native import _native as extension
except ImportError:
    AVAILABLE = False
else:
    AVAILABLE = True

__all__ = ["AVAILABLE", "extension"]
