"""Run a command with its output on stderr, then print its seconds and peak MB: meter.py COMMAND...

A child's peak memory starts at its parent's, so the parent has to be a process as small as this one.
"""

import os
import sys
import time

start_time = time.perf_counter()
child_pid = os.posix_spawnp(sys.argv[1], sys.argv[1:], os.environ, file_actions=[(os.POSIX_SPAWN_DUP2, 2, 1)])
_, status, usage = os.wait4(child_pid, 0)
print(time.perf_counter() - start_time, usage.ru_maxrss / 1024)
sys.exit(os.waitstatus_to_exitcode(status))
