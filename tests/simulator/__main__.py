"""`python tests/simulator --help`"""

import os
import sys

# The product iterates over sets of strings, whose order Python picks anew for each process unless told.
if os.environ.get("PYTHONHASHSEED") != "0":
    os.execve(sys.executable, [sys.executable, *sys.orig_argv[1:]], os.environ | {"PYTHONHASHSEED": "0"})

for name in [name for name in os.environ if name.startswith(("PLANBUS_", "NATS_", "OTEL_"))]:
    del os.environ[name]
sys.path[0] = os.path.dirname(os.path.dirname(os.path.abspath(__file__)))

from simulator.commands import main  # noqa: E402

sys.exit(main())
