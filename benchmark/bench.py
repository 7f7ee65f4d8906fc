"""What every benchmark needs: the device, a clock, and the ceilings measured in this run."""

import functools
import statistics
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch

from flag_gems.runtime.baseline import Call
from flag_gems.runtime.engine import current_engine
from flag_gems.toolkit.measure.clocks import Clock, interleaved

Samples = dict[str, list[float]]


@dataclass
class Bench:
    device: torch.device
    clock: Clock
    clock_name: str
    seconds: float
    """For each case. With none it is a self-test, which takes one sample of each call."""
    compiled_rivals: bool = False
    ceilings: dict[str, float] = field(default_factory=dict)

    @property
    def interpreted(self) -> bool:
        return self.device.type == "cpu"

    @property
    def module(self) -> Any:
        return torch.get_device_module(self.device)

    def sample(self, calls: Mapping[str, Call]) -> Samples:
        return interleaved(self.clock, calls, self.seconds)

    def least_seconds(self, flops: int, moved_bytes: int, dtype: torch.dtype, tf32: bool) -> float:
        """The time of the vendor's best matmul, or of a plain copy, for this much work."""
        if "copy" not in self.ceilings:
            source = torch.randn(2**8 if self.interpreted else 2**27, device=self.device)
            copy = functools.partial(torch.empty_like(source).copy_, source)
            self.ceilings["copy"] = 2 * source.nbytes / self._median(copy)
        if not flops:
            return moved_bytes / self.ceilings["copy"]
        if dtype == torch.int8 and "float8_e4m3fn" in current_engine().executor.target(self.device).dtypes:
            # The matrix units take both at one rate, of which `_int_mm` reaches two thirds.
            dtype = torch.float8_e4m3fn
        name = "tf32" if tf32 and dtype == torch.float32 else str(dtype).removeprefix("torch.")
        if name not in self.ceilings:
            side = 16 if self.interpreted else 8192
            self.ceilings[name] = 2 * side**3 / self._median(_vendor_matmul(side, dtype, self.device))
        return max(flops / self.ceilings[name], moved_bytes / self.ceilings["copy"])

    def peak_bytes(self, calls: Mapping[str, Call], beyond_inputs: bool) -> dict[str, int]:
        """Empty where the device keeps no such count."""
        if not hasattr(self.module, "max_memory_allocated"):
            return {}
        peaks = {}
        for name, call in calls.items():
            self.module.reset_peak_memory_stats()
            before = self.module.memory_allocated() if beyond_inputs else 0
            call()
            peaks[name] = self.module.max_memory_allocated() - before
        return peaks

    def _median(self, call: Call) -> float:
        return statistics.median(self.sample({"ceiling": call})["ceiling"])


def spreads(samples: Mapping[str, Sequence[float]]) -> dict[str, float]:
    def spread(values: Sequence[float]) -> float:
        low, middle, high = statistics.quantiles(values, n=4) if len(values) > 1 else [values[0]] * 3
        return round((high - low) / middle, 4)

    return {name: spread(values) for name, values in samples.items()}


def why_absent(error: Exception) -> str:
    if isinstance(error, ModuleNotFoundError):
        return f"{error.name} is not installed"
    return f"{type(error).__name__}: {next(iter(str(error).strip().splitlines()), '')}"[:200]


def _vendor_matmul(side: int, dtype: torch.dtype, device: torch.device) -> Call:
    a, b = torch.randn(2, side, side, device=device).to(dtype)
    if dtype == torch.int8:
        return lambda: torch._int_mm(a, b.T)
    if dtype.is_floating_point and dtype.itemsize == 1:
        b, one = b.to(torch.float8_e4m3fn), torch.ones((), device=device)  # cuBLAS has no E5M2 times E5M2.
        return lambda: torch._scaled_mm(a, b.T, one, one, out_dtype=torch.bfloat16, use_fast_accum=True)
    return lambda: a @ b.T
