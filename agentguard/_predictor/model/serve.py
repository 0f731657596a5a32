"""A trained model, served by onnxruntime. It corrects the profile's centre and high level for one call."""

import json
import os
from collections.abc import Sequence
from struct import Struct
from typing import TYPE_CHECKING, Any

from agentguard._base.errors import ModelError
from agentguard._predictor.inputs import CENTRE_INPUT, INPUTS, MISSING, PACKED_INPUTS, Call, Example
from agentguard._predictor.model.file import MODEL_ENTRY, check_format, unseal
from agentguard._runtime.process import ProcessExiting, critical_section

if TYPE_CHECKING:
    from numpy import float32
    from numpy.typing import NDArray

    Matrix = NDArray[float32]

_CORRECTIONS = Struct("2f")
_LARGEST_CORRECTION = 30.0

CarriedScores = dict[str | None, tuple[list[float], list[float]]]
"""Scores and deviations on runs that the model had not seen, for each task and (``None``) for the pool."""


class Schema:
    """The columns that follow the built-in inputs. A string's code is its usual effect on the duration."""

    def __init__(
        self,
        tasks: dict[str, float],
        tenants: dict[str, float],
        numbers: list[str],
        strings: dict[str, dict[str, float]],
    ) -> None:
        self.tasks, self.tenants, self.numbers, self.strings = tasks, tenants, numbers, strings
        self.width = 2 + len(numbers) + len(strings)

    def encode(self, run: Call | Example) -> list[float]:
        features: dict[str, Any] = run.features or {}
        row = [self.tasks.get(run.task, 0.0), self.tenants.get(run.tenant or "", 0.0)]
        for name in self.numbers:
            value = features.get(name)
            row.append(value if type(value) is float else MISSING)
        for name, codes in self.strings.items():
            row.append(codes.get(features.get(name, ""), 0.0))
        return row

    def matrix(self, examples: Sequence[Example]) -> "Matrix":
        import numpy as np

        built_in = np.frombuffer(b"".join(example.inputs for example in examples), np.float32)
        further = np.array([self.encode(example) for example in examples], np.float32)
        return np.hstack([built_in.reshape(-1, len(INPUTS)).clip(MISSING), further.reshape(-1, self.width)])


class ServedModel:
    def __init__(self, data: bytes) -> None:
        unseal(data)
        self.data = data
        try:
            self._session = _open_session(data)
            about = self._about()
            self.trained_at, self.data_until = float(about["trained_at"]), float(about["data_until"])
            self.schema = Schema(about["tasks"], about["tenants"], about["numbers"], about["strings"])
            self._follow = float(about["follow"])
            self.tasks = frozenset(self.schema.tasks)
            self._bind(len(INPUTS) + self.schema.width)
        except ModelError:
            raise
        except Exception as error:  # onnxruntime's errors have no narrower base.
            raise ModelError(f"the model cannot be served: {type(error).__name__}: {error}") from error

    def _about(self) -> Any:
        metadata = self._session.get_modelmeta().custom_metadata_map
        if MODEL_ENTRY not in metadata:
            raise ModelError("the file holds no trained model")
        about = json.loads(metadata[MODEL_ENTRY])
        check_format(about["format"])
        if about["inputs"] != list(INPUTS):
            raise ModelError("the model was trained on other inputs than this version of agentguard gives it")
        return about

    def _bind(self, width: int) -> None:
        """Run on two fixed buffers, which halves the cost of a call."""
        import numpy as np

        self._row, self._result = bytearray(4 * width), bytearray(_CORRECTIONS.size)
        self._pack = Struct(f"{PACKED_INPUTS.size}s{self.schema.width}f").pack_into
        self._binding = self._session.io_binding()
        for bind, name, buffer in (
            (self._binding.bind_input, "inputs", self._row),
            (self._binding.bind_output, "corrections", self._result),
        ):
            bind(name, "cpu", 0, np.float32, (1, len(buffer) // 4), np.frombuffer(buffer, np.float32).ctypes.data)
        self._session.run_with_iobinding(self._binding)

    def correct(self, call: Call) -> tuple[float, float]:
        self._pack(self._row, 0, call.inputs, *self.schema.encode(call))
        try:
            with critical_section():
                self._session.run_with_iobinding(self._binding)
        except ProcessExiting:
            return 0.0, 0.0
        centre, high = _CORRECTIONS.unpack(self._result)
        high += self._follow * (centre + call.profile_centre - call.profile_high)
        return (centre, high) if abs(centre) + abs(high) < _LARGEST_CORRECTION else (0.0, 0.0)

    def outputs(self, matrix: "Matrix") -> "Matrix":
        """Safe beside ``correct`` in another thread."""
        outputs: Matrix = self._session.run(None, {"inputs": matrix})[0]
        return outputs

    def high_corrections(self, examples: Sequence[Example]) -> list[float]:
        matrix = self.schema.matrix(examples)
        centres, highs = self.outputs(matrix).T
        corrections = (highs + self._follow * (centres + matrix[:, CENTRE_INPUT])).tolist()
        return [high if run.task in self.tasks else 0.0 for run, high in zip(examples, corrections, strict=True)]

    def carried_scores(self) -> CarriedScores:
        try:
            found = {task: (list(map(float, a)), list(map(float, b))) for task, a, b in self._about()["scores"]}
            return {task: found[task] for task in (None, *self.tasks)}
        except (KeyError, TypeError, ValueError) as error:
            raise ModelError(f"the model's calibration cannot be read: {error!r}") from error


def _open_session(data: bytes) -> Any:
    os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")  # Read once, on import.
    import onnxruntime

    onnxruntime.disable_telemetry_events()
    options = onnxruntime.SessionOptions()
    # The default pool spins a core, and can hang after a fork.
    options.intra_op_num_threads = options.inter_op_num_threads = 1
    options.log_severity_level = 4
    return onnxruntime.InferenceSession(data, options, providers=["CPUExecutionProvider"])
