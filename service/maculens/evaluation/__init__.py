"""Labelled images through the serving code: label tables, calibration and reports."""
