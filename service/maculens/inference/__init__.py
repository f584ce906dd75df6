"""From prepared pixels to a result: bundles, sampling, the gate, decisions and maps."""
