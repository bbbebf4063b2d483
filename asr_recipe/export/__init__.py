"""Adapters to other toolkits: icefall checkpoints and sherpa-onnx."""
