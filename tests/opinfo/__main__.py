import argparse
import collections
import os
import sys

import torch

from flag_gems.ops.catalog import OPS
from tests import opinfo
from tests.opinfo.exemptions import NO_CPU_KERNEL, is_exempt
from tests.opinfo.samples import DTYPES
from tests.opinfo.sweep import FAMILIES, Sweep, ops_of

LEAST_SHARE = 0.95


def _report(name, tally, unreached, shown):
    share = tally.on_triton / max(tally.valid, 1)
    print(
        f"{name}: {tally.on_triton} of {tally.valid} valid samples on Triton ({share:.2%}); "
        f"{tally.invalid} invalid, {tally.elsewhere} that call none of its ops; "
        f"{tally.calls.total()} calls compared; {len(tally.mismatches)} mismatches"
    )
    for (op, reason), count in tally.declined.most_common():
        listed = "exempt" if is_exempt(op, reason) else "UNLISTED"
        print(f"  {listed}: {op}: {reason} ({count}, as in {tally.examples[op, reason]})")
    seen = collections.Counter()
    for mismatch in tally.mismatches:
        seen[entry := mismatch.split()[0]] += 1
        if seen[entry] <= shown:
            print(f"  MISMATCH {mismatch}")
    if seen:
        print(f"  mismatches by entry: {dict(seen)}")
    if unreached:
        print(f"  never ran on Triton: {', '.join(unreached)}")
    sys.stdout.flush()


def main():
    parser = argparse.ArgumentParser(
        description=opinfo.__doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    parser.add_argument("families", nargs="*", metavar="FAMILY", help=", ".join(FAMILIES))
    parser.add_argument(
        "--only", action="append", default=[], metavar="ENTRY", help='a name in op_db, or "extra"'
    )
    parser.add_argument("--dtype", action="append", choices=[str(dtype)[6:] for dtype in DTYPES])
    parser.add_argument(
        "--samples", type=int, metavar="N", help="at most N dtypes an entry, and N samples of each"
    )
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--target", help="run this chip's plans, such as sm_90's")
    parser.add_argument("--show", type=int, default=4, metavar="N", help="mismatches to print for each entry")
    options = parser.parse_args()
    if unknown := set(options.families) - set(FAMILIES):
        parser.error(f"no family named {unknown.pop()}; there are {', '.join(FAMILIES)}")
    dtypes = [getattr(torch, name) for name in options.dtype] if options.dtype else DTYPES
    whole = not (options.only or options.dtype or options.samples)

    os.environ["USE_C_EXTENSION"] = "0"  # What C++ replays is not checked.
    valid = on_triton = faults = 0
    for name in options.families or FAMILIES:
        tally = Sweep(
            FAMILIES[name], dtypes, options.only, options.samples, options.seed, options.target
        ).run()
        unreached = [
            x
            for op in ops_of(FAMILIES[name])
            for x in op.aten
            if x
            not in {
                *tally.calls,
                *(x for op in OPS.values() if op.is_composite for x in op.aten),
                *NO_CPU_KERNEL,
            }
        ]
        _report(name, tally, unreached, options.show)
        valid, on_triton = valid + tally.valid, on_triton + tally.on_triton
        faults += (
            len(tally.mismatches)
            + whole * len(unreached)
            + sum(not is_exempt(*key) for key in tally.declined)
        )
    print(f"torch {torch.__version__}: {on_triton} of {valid} on Triton ({on_triton / max(valid, 1):.2%})")
    return int(bool(faults) or not valid or on_triton < LEAST_SHARE * valid)


if __name__ == "__main__":
    sys.exit(main())
