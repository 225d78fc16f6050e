"""`python -m phaseo_async`, the same as `phaseo-async`."""

import sys

from .cli import main

if __name__ == "__main__":
    sys.exit(main())
