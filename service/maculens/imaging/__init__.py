"""From the bytes of a file to the pixels that a model takes, in serving and training alike."""
