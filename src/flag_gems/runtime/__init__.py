"""Plans, their executors, and the record of what ran."""

from flag_gems.backends import require_stack

require_stack()
