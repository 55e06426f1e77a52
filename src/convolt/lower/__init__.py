"""From ONNX nodes to calls of the planner."""
