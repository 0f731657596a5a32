"""Boosted trees that correct the profiles. Serving takes onnxruntime, and training the ``train`` extra."""

from importlib.util import find_spec


def can_train() -> bool:
    return all(map(find_spec, ("lightgbm", "onnx")))
