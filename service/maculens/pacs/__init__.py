"""Results for hospital systems: DICOM reports, FHIR, studies and DICOMweb."""
