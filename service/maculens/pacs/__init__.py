"""DICOMweb: studies that a PACS pushes, or that are fetched from it."""
