"""DeepSpeed on the pretend GPU: its CUDA accelerator under the card's name, and Adam's kernels.

DeepSpeed settles on its device as it is imported, so call `install()` before anything imports it.
"""

import importlib.util
import os
import sys
import types
from pathlib import Path

from tests.gpu.pretend.nccl import TRANSPORT
from tests.gpu.pretend.streams import NAME

_PACKAGE = "deepspeed.accelerator"
_RENAMED = {
    "import torch.cuda": "import torch",
    "torch.cuda": f"torch.{NAME}",
    "'cuda": f"'{NAME}",
    "'nccl'": repr(TRANSPORT),
}


def _adam(tensors, lr, beta1, beta2, eps, step, is_decoupled, corrects_bias, decay):
    gradient, parameter, mean, square = tensors
    weights = parameter.float()
    gradient = gradient.float() if is_decoupled else gradient.float() + decay * weights
    mean.lerp_(gradient, 1 - beta1)
    square.lerp_(gradient.square(), 1 - beta2)
    first, second = (1 - beta1**step, 1 - beta2**step) if corrects_bias else (1, 1)
    change = mean / first / ((square / second).sqrt() + eps)
    parameter.copy_(weights - lr * (change + decay * weights if is_decoupled else change))


class _AdamKernels:
    """Stands for the builders and the compiled modules of FusedAdam and DeepSpeedCPUAdam."""

    NAME, _is_decoupled = "adam", {}

    def load(self, *args, **kwargs):
        return self

    def is_compatible(self, *args, **kwargs):
        return True

    def multi_tensor_adam(self, chunk_size, overflow_flag, lists, *settings):
        for tensors in zip(*lists, strict=True):
            if any(each.is_cpu or not each.is_contiguous() for each in tensors):
                raise RuntimeError("FusedAdam expects contiguous tensors on the card")
            _adam(tensors, *settings)

    def create_adam(self, key, lr, beta1, beta2, eps, decay, is_decoupled, verbose):
        self._is_decoupled[key] = is_decoupled

    def destroy_adam(self, key):
        pass

    def adam_update(self, key, step, lr, beta1, beta2, eps, decay, corrects_bias, *tensors):
        parameter, gradient, mean, square = tensors
        if not all(each.is_cpu for each in tensors):
            raise RuntimeError("DeepSpeedCPUAdam would read the card's memory")
        settings = (lr, beta1, beta2, eps, int(step), self._is_decoupled[key], corrects_bias, decay)
        _adam((gradient, parameter, mean, square), *settings)


def _run_module(name, replacements):
    """The names that one of DeepSpeed's accelerator modules defines, with its text changed."""
    path = Path(importlib.util.find_spec("deepspeed").origin).with_name("accelerator") / name
    text = path.with_suffix(".py").read_text()
    for old, new in replacements.items():
        text = text.replace(old, new)
    names = {"__name__": f"{_PACKAGE}.{name}", "__package__": _PACKAGE}
    exec(compile(text, f"accelerator/{name}.py", "exec"), names)
    return names


def _make_accelerator():
    cpu = _run_module("cpu_accelerator", {})["CPU_Accelerator"]

    class Accelerator(_run_module("cuda_accelerator", _RENAMED)["CUDA_Accelerator"]):
        # CUDA's builders would look for nvcc.
        op_builder_dir, get_op_builder = cpu.op_builder_dir, cpu.get_op_builder
        create_op_builder = cpu.create_op_builder

        def is_triton_supported(self):
            return False

    return Accelerator()


def install():
    """DeepSpeed takes only accelerators that it knows by name, so the card takes the CPU's."""
    stand_in = types.ModuleType(f"{_PACKAGE}.cpu_accelerator")
    stand_in.CPU_Accelerator = _make_accelerator
    sys.modules[stand_in.__name__] = stand_in
    os.environ["DS_ACCELERATOR"] = "cpu"
    import deepspeed.ops.adam

    deepspeed.ops.adam.fused_adam.FusedAdamBuilder = _AdamKernels
    deepspeed.ops.adam.cpu_adam.CPUAdamBuilder = _AdamKernels
