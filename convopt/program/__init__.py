"""What lowering yields and executors run, and its plan for one shape. Nothing here knows ONNX."""
