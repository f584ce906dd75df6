"""`maculens compare`: recipes against each other, by the protocol of Morano et al."""
