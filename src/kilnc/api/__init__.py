"""What `kilnc` exports of the compiler."""

from kilnc.api.compiling import compile

__all__ = ["compile"]
