"""A result as a map, a picture, a PDF, a DICOM report or FHIR."""
