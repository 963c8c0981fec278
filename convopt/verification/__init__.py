"""Comparing a compiled model, step by step, with onnxruntime and with float64."""
