"""The fastest available forward pass of a trained model."""

from keras_tricks._core.inference.predictors import Predictor, create_onnx_predictor, create_predictor

__all__ = ["Predictor", "create_onnx_predictor", "create_predictor"]
