"""All that knows an operating system. The rest of kilnc asks `host`.

`interface` says what a system provides: to Python as methods, and to generated code as the LLVM
functions in the `.ll` files. Generated code itself is the same on every system.
"""

import sys

from kilnc.base.system.interface import System

host: System
if sys.platform == "win32":
    from kilnc.base.system.windows import Windows

    host = Windows()
elif sys.platform == "darwin":
    from kilnc.base.system.macos import MacOS

    host = MacOS()
else:
    from kilnc.base.system.linux import Linux

    host = Linux()
