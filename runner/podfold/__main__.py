"""The entry point of `python -m podfold`."""

import sys

from podfold.cli.main import main

sys.exit(main())
