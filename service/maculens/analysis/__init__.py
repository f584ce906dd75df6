"""From a model's scores to the answer for an image, a volume, an eye and a patient."""
