"""DICOM files as sources of pictures."""
