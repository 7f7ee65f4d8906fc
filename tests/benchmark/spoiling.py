import types

from flag_gems.runtime.engine import Engine, current_engine


def spoiling(kernel):
    """An engine whose results are 50% too large after this kernel."""
    executor = current_engine().executor

    def program(plan, device):
        run = executor.program(plan, device)

        def spoiled(slots):
            results = run(slots)
            if plan.launches[0].kernel.fn.__name__ == kernel:
                (results[0] if isinstance(results, tuple) else results).mul_(1.5)
            return results

        return spoiled

    return Engine(types.SimpleNamespace(target=executor.target, program=program), "cpu")
