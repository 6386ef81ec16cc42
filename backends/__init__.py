"""The back ends, which lower a model to C, firmware, TFLite or ONNX."""
