"""A model bundle: its manifest and vocabulary, its onnxruntime sessions, and dropout sampling."""
