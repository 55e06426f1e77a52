"""All that depends on the operating system. `posix` serves Linux and macOS, and has the docs."""

import sys

if sys.platform == "win32":
    from convolt.system import windows as _system
else:
    from convolt.system import posix as _system

CLOCK_CALL = _system.CLOCK_CALL
HAS_JIT_LINK = _system.HAS_JIT_LINK
TICK_SECONDS = _system.TICK_SECONDS
YIELD_FUNCTION = _system.YIELD_FUNCTION
around_fork = _system.around_fork
delaying_writers = _system.delaying_writers
is_trusted = _system.is_trusted
keeping_signal_action = _system.keeping_signal_action
l2_bytes = _system.l2_bytes
make_private = _system.make_private
make_read_only = _system.make_read_only
mark_reclaimable = _system.mark_reclaimable
physical_memory = _system.physical_memory
private_mapping = _system.private_mapping
read_at = _system.read_at
