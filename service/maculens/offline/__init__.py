"""`maculens analyze`: files and folders, with no server."""
