from .errors import ConvoltError as ConvoltError
from .errors import InputError as InputError
from .errors import LimitError as LimitError
from .errors import ModelError as ModelError
from .errors import ShapeError as ShapeError
from .inference import ExecutionMode as ExecutionMode
from .inference import ExecutionOrder as ExecutionOrder
from .inference import GraphOptimizationLevel as GraphOptimizationLevel
from .inference import InferenceSession as InferenceSession
from .inference import ModelMetadata as ModelMetadata
from .inference import NodeArg as NodeArg
from .inference import RunOptions as RunOptions
from .inference import SessionOptions as SessionOptions
from .inference import SlowOperatorWarning as SlowOperatorWarning
from .inference import get_available_providers as get_available_providers
from .inference import get_device as get_device
from .inference import replace_onnxruntime as replace_onnxruntime
from .inference import set_default_logger_severity as set_default_logger_severity

__version__: str
