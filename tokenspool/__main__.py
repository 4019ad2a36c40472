"""`python -m tokenspool`."""

import sys

from tokenspool.cli import main

sys.exit(main())
