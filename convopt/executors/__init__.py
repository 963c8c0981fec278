"""The two executors that run a schedule, and onnxruntime for the operators that convopt lacks."""
