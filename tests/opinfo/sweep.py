"""Runs one family's samples and keeps count."""

import collections
import importlib
import pkgutil
import random
import traceback
import warnings
from dataclasses import dataclass, field

import torch

import flag_gems
from flag_gems.ops.catalog import OPS
from flag_gems.runtime.engine import current_engine, using_engine
from flag_gems.toolkit.crosscheck import CheckingEngine
from tests.harness import DEVICE, INTERPRETED, running_as
from tests.opinfo import families
from tests.opinfo.overloads import native_results, sibling_calls
from tests.opinfo.samples import DTYPES, Sample, entries, error_samples, valid_samples

FAMILIES = {
    module.name: importlib.import_module(f"{families.__name__}.{module.name}").FAMILY
    for module in pkgutil.iter_modules(families.__path__)
}


def ops_of(family):
    homes = tuple(f"flag_gems.ops.{folder}" for folder in family.folders)
    return [op for op in OPS.values() if op.aten and op.planner.__module__.startswith(homes)]


@dataclass
class Tally:
    valid: int = 0
    """Samples that PyTorch accepts, that have elements, and that call one of the family's ops."""
    on_triton: int = 0
    """Those of them in which no call fell back, forward or backward."""
    elsewhere: int = 0
    """Samples that call none of the family's ops: views, and ops that PyTorch composes from others."""
    invalid: int = 0
    calls: collections.Counter = field(default_factory=collections.Counter)
    """Compared with PyTorch, by overload."""
    declined: collections.Counter = field(default_factory=collections.Counter)
    """Valid samples, by op and reason."""
    examples: dict = field(default_factory=dict)
    mismatches: list = field(default_factory=list)


class Sweep:
    def __init__(self, family, dtypes=DTYPES, only=(), most=None, seed=0, form=None):
        self.tally = Tally()
        self._family, self._dtypes, self._only, self._most, self._form = family, dtypes, only, most, form
        self._random = random.Random(seed)
        self._checked = []

    def run(self):
        overloads = [overload for op in ops_of(self._family) for overload in op.aten]
        include = [name if "." in name else f"{name}.default" for name in overloads]
        with running_as(self._form, ops=include, strict=False), warnings.catch_warnings():
            warnings.simplefilter("ignore")
            self._engine = CheckingEngine(current_engine(), self._checked.append)
            with using_engine(self._engine):
                samples = self._samples()
                while sample := self._as_stock(lambda: next(samples, None)):
                    self._try(sample)
        return self.tally

    def _choose(self, items):
        return items if self._most is None else self._random.sample(items, min(self._most, len(items)))

    def _samples(self):
        family = self._family
        for name in family.opinfos:
            for info in entries(name) if not self._only or name in self._only else ():
                dtypes = [dtype for dtype in self._dtypes if info.supports_dtype(dtype, DEVICE)]
                for dtype in self._choose(dtypes):
                    yield from valid_samples(info, dtype, self._choose)
                if INTERPRETED:  # On a device some of these are asserts, which end the process's use of it.
                    yield from self._choose(list(error_samples(info)))
        for dtype in self._dtypes if not self._only or "extra" in self._only else ():
            torch.manual_seed(0)
            for label, call in self._choose(list(family.extra(dtype, DEVICE))):
                yield Sample(f"{label} {str(dtype)[6:]}", call)

    def _as_stock(self, call):
        with self._engine.suspended(), torch.enable_grad():
            return call()

    def _both_ways(self, label, call):
        """Whether PyTorch accepts the call, and the ATen calls that we computed for it."""
        expected = _failure(lambda: self._as_stock(call))
        flag_gems.reset_stats()
        self._checked.clear()
        found = _failure(call)
        if (found or expected) and not isinstance(found, type(expected)):
            where = "".join(traceback.format_exception(found, limit=-3))[-900:] if found else "nothing"
            self.tally.mismatches.append(f"{label}: PyTorch raises {expected!r}; we raise {where}")
        checked = list(self._checked)
        self.tally.calls.update(each.name for each in checked)
        self.tally.mismatches += [f"{label}: {each}" for each in checked if each.fault]
        return expected is None, checked

    def _try(self, sample):
        tally = self.tally
        valid, checked = self._both_ways(sample.label, sample.call)
        declined = [(op, reason) for op, counts in flag_gems.stats().items() for reason in counts.reasons]
        if not valid:
            tally.invalid += 1
        elif not checked and not declined:
            tally.elsewhere += 1
        elif not sample.empty:
            tally.valid += 1
            tally.on_triton += not declined
            tally.declined.update(declined)
            tally.examples |= {key: sample.label for key in declined if key not in tally.examples}
        for each in {each.name: each for each in reversed(checked) if not each.fault}.values():
            if len(OPS[each.op.name].aten) > 1 and each.op is not OPS[each.op.name]:
                results = self._as_stock(lambda each=each: native_results(each))
                for overload, call in sibling_calls(each, results, self._random.randrange(3)):
                    self._both_ways(f"{sample.label} as {overload}", call)


def _failure(call):
    try:
        call()
    except Exception as error:
        return error
    return None
