"""Learns which pictures get no diagnosis, from generated pictures and spoiled copies."""
