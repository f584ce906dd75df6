"""Trains A+L networks and exports them as bundles. The service never imports this package."""
