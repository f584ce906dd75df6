"""The shipped recipes, and their schema."""
