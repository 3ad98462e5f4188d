"""`python -m jitlab`, which is the form that `torchrun -m` needs."""

import sys

from jitlab.cli import main

if __name__ == "__main__":
    sys.exit(main())
