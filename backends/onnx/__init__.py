"""The ONNX back end: writes one tier of a float or int8 model as an ONNX graph."""
