"""A trained network as the ONNX graphs of a bundle."""
