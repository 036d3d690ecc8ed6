"""Show a real model at work: in a chat, on logs and letters, in agents, on git, and beside a plain loop.

Without --model, SmolLM3 is served for as long as this lasts.
"""

import argparse
import subprocess
import sys
from contextlib import nullcontext
from pathlib import Path

from serve import HERE, serving


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", help="any name that `planbus run --model` takes")
    parser.add_argument("--data", help="the folder that holds nestful-v1/ and bfcl/, for the comparison")
    options = parser.parse_args()
    data = options.data and Path(options.data).expanduser().absolute()
    if data and not data.is_dir():
        parser.error(f"there is no folder {data}")
    with nullcontext(options.model) if options.model else serving() as model:
        parts = {
            "chat": [HERE / "chat_demo.py", model],
            "logsearch": [HERE / "logsearch_demo.py", model],
            "triage": [HERE / "triage_demo.py", model],
            "agents": [HERE / "agent_demo.py", model],
            "git": [HERE.parents[1] / "examples" / "git" / "demo.py", model],
        }
        if data:
            parts["comparison"] = [HERE / "compare.py", data, "--model", model]
        failed = []
        for name, command in parts.items():
            print(f"\n== {name}", flush=True)
            if subprocess.run([sys.executable, *command]).returncode:
                failed.append(name)
    if not data:
        print("\nThe comparison was left out, as no folder of data was named.")
    if failed:
        sys.exit(f"Failed: {', '.join(failed)}")


if __name__ == "__main__":
    main()
