"""The names of a board's files in a design folder."""

from bitmill_boards.families import FAMILIES
from bitmill_boards.families.xc7 import SCRIPT_FILE

TOP = "bitmill_top"
TOP_FILE = f"{TOP}.v"
PLL_FILE = "bitmill_pll.v"
OVERLAY = "bitmill_overlay"
OVERLAY_FILE = f"{OVERLAY}.v"
HANDOFF_FILE = "bitmill.hwh"
DRIVER_FILE = "bitmill_pynq.py"
MODULE_FILE = "bitmill_standalone.v"
CAMERA_FILE = "bitmill_camera.v"
IMAGE_FILE = "bitmill_model.bin"

NAMES = (
    TOP_FILE, PLL_FILE, SCRIPT_FILE, OVERLAY_FILE, HANDOFF_FILE, DRIVER_FILE,
    *(name for x in FAMILIES.values() for name in (x.constraints_file, x.bitstream_file)),
)  # fmt: skip
"""Everything that `generate` or `build` may put in a folder, for any board."""
