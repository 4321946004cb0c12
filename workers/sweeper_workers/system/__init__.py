"""All that differs between Linux, macOS and Windows."""

import sys

LINUX = sys.platform == "linux"
WINDOWS = sys.platform == "win32"
CAN_FORK = LINUX  # Fork is unsafe on macOS and absent on Windows.
