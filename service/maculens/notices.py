"""What the person at the terminal should know, though the work goes on."""

import sys


def notice(message: str) -> None:
    print(f"Note: {message}", file=sys.stderr)
