"""The network, its loss, and the loop that fits it."""
