"""A profiler that samples by CPU time. `python sampling.py FILE ARGS` runs `planbus ARGS` under it.

One that samples by the clock blames, on a busy machine, the system calls at which a process loses its core.
Here the kernel signals the thread that used the time, and faulthandler writes that thread's stack at once.
If that catches a frame half made, the process dies of SIGSEGV. Take the profile again, or a shorter one.
"""

import atexit
import faulthandler
import os
import re
import signal
import sys
from collections import Counter
from pathlib import Path

_INTERVAL_S, _SHOWN = 0.002, 35
_FRAME = re.compile(
    r'File "(?:.*/(?:site-packages|services|bus|schemas|python3\.\d+)/)?(.*)", line \S+ in (.*)'
)


def start(path: Path) -> None:
    out = os.open(path, os.O_WRONLY | os.O_CREAT | os.O_TRUNC | os.O_APPEND)
    faulthandler.register(signal.SIGPROF, out, all_threads=False)
    signal.setitimer(signal.ITIMER_PROF, _INTERVAL_S, _INTERVAL_S)
    atexit.register(signal.setitimer, signal.ITIMER_PROF, 0)


def summarise(dump: str) -> None:
    stacks = [[f"{file}:{name}" for file, name in _FRAME.findall(each)] for each in dump.split("Stack (")[1:]]
    stacks = [stack for stack in stacks if stack]
    own = Counter(stack[0] for stack in stacks)
    within = Counter(frame for stack in stacks for frame in set(stack))
    for title, counts in (
        ("in the function or C code that it calls", own),
        ("with all that it calls", within),
    ):
        print(f"Share of {len(stacks)} samples, {title}:", file=sys.stderr)
        for frame, count in counts.most_common(_SHOWN):
            print(f"  {count / len(stacks):6.1%}  {frame}", file=sys.stderr)


if __name__ == "__main__":
    start(Path(sys.argv.pop(1)))

    from planbus.cli import main

    main()
