"""Label tables, the cases that they name, and their splits."""
