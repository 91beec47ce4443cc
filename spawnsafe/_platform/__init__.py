"""Everything that depends on the operating system: signals, /proc, resource limits and descriptors.

`system` is posix.py or windows.py, which define the same names. To support another system, write a third such
file. kernel32.py serves windows.py, and linux.py has what only the fork gate and warm starts need.
"""

import sys

if sys.platform == "win32":
    from spawnsafe._platform import windows as system
else:
    from spawnsafe._platform import posix as system

__all__ = ["system"]
