"""`python -m convolt`."""

from convolt.cli import main

main()
