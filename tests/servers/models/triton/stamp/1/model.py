"""Answers with its own version."""

import numpy as np
import triton_python_backend_utils as triton


class TritonPythonModel:
    def initialize(self, settings):
        self.version = np.array([int(settings["model_version"])], dtype=np.int32)

    def execute(self, requests):
        return [triton.InferenceResponse([triton.Tensor("VERSION", self.version)]) for _ in requests]
