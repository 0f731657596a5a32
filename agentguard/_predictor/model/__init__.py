"""The trained model: training it, writing it as ONNX, and serving it."""
