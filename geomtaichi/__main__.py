"""`python -m geomtaichi` is the `geomtaichi` command."""

import sys

from geomtaichi.cli import main

if __name__ == "__main__":
    sys.exit(main())
