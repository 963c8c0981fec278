"""The graph IR, which is onnx-ir's: reading it, evaluating its shapes, and writing it.

Nodes stay standard ONNX operators on NCHW tensors throughout. Fusions, layouts and algorithms are
decisions attached to them, which only lowering acts on.
"""
