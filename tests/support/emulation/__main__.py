"""As `python -c CODE ARGUMENTS...`, with the emulator serving CPU tensors."""

import sys

from support import emulation

with emulation.emulate():
    del sys.argv[0]
    exec(sys.argv[0], {"emulation": emulation})
