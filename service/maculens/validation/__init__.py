"""From stored predictions to thresholds, operating points, the report and the model card."""
