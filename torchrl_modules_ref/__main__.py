"""``python -m torchrl_modules_ref`` is the ``torchrl-ref`` command."""

import sys

from torchrl_modules_ref.cli import main

if __name__ == "__main__":
    sys.exit(main())
