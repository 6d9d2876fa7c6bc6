"""`python -m apex run`, `doctor`, `check`, `warmup` and `cache`."""

import sys

from apex._cli.main import main

if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
