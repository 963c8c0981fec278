"""Running a program, fresh from lowering or read from a file. Nothing here knows ONNX."""
