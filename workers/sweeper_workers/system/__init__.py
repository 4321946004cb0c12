"""All that differs between Linux, macOS and Windows."""

import os
import sys

LINUX = sys.platform == "linux"
WINDOWS = sys.platform == "win32"
CAN_FORK = LINUX  # Fork is unsafe on macOS and absent on Windows.
GVISOR = LINUX and not os.path.exists("/proc/locks")
"""This sandbox passes for Linux, but shows neither a process's locks nor its signal handlers."""
