"""Random nodes of every ONNX operator, run wherever a node can stand, against ONNX Runtime.

`pytest tests/sweep` is the quick form, and `python -m tests.sweep --help` describes the long one.

| file | its job |
| --- | --- |
| `draw.py` | lists the schemas, and draws one node with its inputs |
| `recipes/` | say what is valid for each operator |
| `values.py` | fills tensors |
| `placements.py` | puts the node into models |
| `oracle.py` | finds what the node should give |
| `judges.py` | compare results |
| `known.py` | lists where ONNX Runtime is not to be followed |
| `check.py` | gives the verdict on one draw |
| `engines.py` | runs both engines in processes of their own |
"""
