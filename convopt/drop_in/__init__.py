"""Standing in for onnxruntime, in programs that were written for it."""
