"""A model of images as one ONNX file. It needs the `onnx` extra."""
