"""PULSELoCo on torch.distributed process groups, for CPU and CUDA tensors."""

from pulseloco.torch._group import connect
from pulseloco.torch._optimizer import OuterOptimizer
from pulseloco.torch._reducer import Reducer

__all__ = ["OuterOptimizer", "Reducer", "connect"]
