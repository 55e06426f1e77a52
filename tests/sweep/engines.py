"""Both engines, each in a process of its own, so that a crash or a hang costs only one draw."""

import multiprocessing
import os
import warnings

import onnx

import convolt

_PATIENCE_SECONDS = 60


class RunError(Exception):
    """An engine raised, crashed or hung."""

    @property
    def is_fatal(self) -> bool:
        return str(self) in ("crashed", "hung")


class Engine:
    def __init__(self, run) -> None:
        self._run, self.process = run, None

    def __call__(self, model: onnx.ModelProto, feeds: dict) -> list:
        if self.process is None:
            context = multiprocessing.get_context("spawn")
            self._pipe, far_end = context.Pipe()
            self.process = context.Process(target=_serve, args=(self._run, far_end), daemon=True)
            self.process.start()
            far_end.close()
        try:
            self._pipe.send((model.SerializeToString(), feeds))
            if not self._pipe.poll(_PATIENCE_SECONDS):
                raise TimeoutError
            answer = self._pipe.recv()
        except (EOFError, OSError) as error:
            self.stop()
            raise RunError("hung" if isinstance(error, TimeoutError) else "crashed") from None
        if isinstance(answer, str):
            raise RunError(answer)
        return answer

    def stop(self) -> None:
        if self.process is not None:
            self.process.kill()
            self.process.join()
            self._pipe.close()
            self.process = None


def _serve(run, pipe) -> None:
    os.environ["ORT_DISABLE_TELEMETRY"] = "1"
    warnings.simplefilter("ignore")
    while True:
        request = pipe.recv()
        try:
            pipe.send(run(*request))
        except Exception as error:
            pipe.send(f"{type(error).__name__}: {' '.join(str(error).split())}")


def _run_convolt(model: bytes, feeds: dict) -> list:
    return convolt.InferenceSession(model, threads=1).run(None, feeds)


def _run_onnxruntime(model: bytes, feeds: dict) -> list:
    import onnxruntime

    onnxruntime.set_default_logger_severity(4)
    options = onnxruntime.SessionOptions()
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    options.intra_op_num_threads = 1
    session = onnxruntime.InferenceSession(
        model, options, ["CPUExecutionProvider"], enable_fallback=False
    )
    return session.run(None, feeds)


on_convolt, on_onnxruntime = Engine(_run_convolt), Engine(_run_onnxruntime)
