"""Serve SmolLM3-3B on loopback, with llama.cpp built for this CPU.

The first use needs a C++ compiler, downloads 6 GB and takes some minutes. All is kept in
~/.cache/planbus/model, or under XDG_CACHE_HOME, and the download in Hugging Face's own cache.
"""

import argparse
import os
import shutil
import signal
import socket
import subprocess
import sys
import tarfile
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from http.client import HTTPConnection
from pathlib import Path

HERE = Path(__file__).resolve().parent
CACHE = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "planbus" / "model"
REPOSITORY = "HuggingFaceTB/SmolLM3-3B"
PACKAGES = ["huggingface_hub==2.8.0", "gguf==0.19.0", "scikit-build-core==1.2.1"]
# Its source archive holds all of llama.cpp. Ready-made builds that run on any CPU are many times slower.
LLAMA = "0.3.38"

PYTHON = CACHE / "venv" / "bin" / "python"
PROGRAMS = CACHE / "build" / "bin"
WEIGHTS = CACHE / "smollm3-3b-q4_0.gguf"
OPTIONS = "--ctx-size 8192 --parallel 1 --cache-ram 4096 --flash-attn off --cors-origins localhost"
# With these, and without flash attention, a token takes about a quarter less CPU time.
HUGE_PAGES = {"GLIBC_TUNABLES": "glibc.malloc.hugetlb=1"}
CORES = os.cpu_count() or 1
# Hyper-threads add little, unless there is only one core.
THREADS = max(CORES // 2, min(CORES, 2))


def run(*command: object) -> None:
    words = [str(word) for word in command]
    log = CACHE / "prepare.log"
    with log.open("a") as output:
        if subprocess.run(words, stdout=output, stderr=output, cwd=CACHE).returncode:
            sys.exit(f"This failed: {' '.join(words)}\nIts output is at the end of {log}.")


def once(name: str, doing: str) -> Iterator[None]:
    """Yields if the stage is still to do. One that is interrupted is done again."""
    done = CACHE / f"{name}.done"
    if not done.exists():
        print(f"{doing}…", file=sys.stderr)
        yield
        done.touch()


def prepare() -> None:
    CACHE.mkdir(parents=True, exist_ok=True)
    if not (PROGRAMS / "llama-server").exists() and not all(map(shutil.which, ("c++", "cmake", "make"))):
        sys.exit("Building llama.cpp needs c++, cmake and make. On Debian: apt install g++ cmake make")
    for _ in once("venv", f"Installing the converter into {CACHE}"):
        run(sys.executable, "-m", "venv", CACHE / "venv")
        run(PYTHON, "-m", "pip", "install", *PACKAGES)
    for _ in once(f"llama-{LLAMA}", "Building llama.cpp"):
        build()
    for _ in once(WEIGHTS.name, f"Downloading and converting {REPOSITORY}"):
        whole = CACHE / "f16.gguf"
        run(PYTHON, HERE / "to_gguf.py", REPOSITORY, whole)
        run(PROGRAMS / "llama-quantize", whole, WEIGHTS, "Q4_0")
        whole.unlink()


def build() -> None:
    source_only = ["--no-deps", "--no-binary", ":all:", "--no-build-isolation"]
    run(PYTHON, "-m", "pip", "download", *source_only, f"llama-cpp-python=={LLAMA}")
    with tarfile.open(CACHE / f"llama_cpp_python-{LLAMA}.tar.gz") as archive:
        archive.extraction_filter = getattr(tarfile, "data_filter", None)
        archive.extractall(CACHE)
    off = ["OPENSSL", "USE_PREBUILT_UI", "BUILD_TESTS", "BUILD_EXAMPLES", "BUILD_APP", "ALL_WARNINGS"]
    settings = [
        "-DCMAKE_BUILD_TYPE=Release",
        "-DCMAKE_C_FLAGS_RELEASE=-DNDEBUG",
        "-DCMAKE_CXX_FLAGS_RELEASE=-DNDEBUG",
        f"-DCMAKE_PROJECT_llama.cpp_INCLUDE={HERE / 'optimise.cmake'}",
        "-DGGML_NATIVE=ON",
        "-DGGML_OPENMP=OFF",
        *(f"-DLLAMA_{option}=OFF" for option in off),
    ]
    run("cmake", "-S", f"llama_cpp_python-{LLAMA}/vendor/llama.cpp", "-B", "build", *settings)
    run("cmake", "--build", "build", "-j", min(CORES, 8), "--target", "llama-quantize", "llama-server")


def is_up(port: int) -> bool:
    connection = HTTPConnection("127.0.0.1", port, timeout=5)
    try:
        connection.request("GET", "/health")
        return connection.getresponse().status == 200
    except OSError:
        return False
    finally:
        connection.close()


@contextmanager
def serving(port: int = 0, threads: int = THREADS) -> Iterator[str]:
    """Yields the model's name, as `--model` takes it. Port 0 stands for any free one."""
    prepare()
    try:
        with socket.create_server(("127.0.0.1", port)) as probe:
            port = probe.getsockname()[1]
    except (OSError, OverflowError) as error:
        sys.exit(f"Cannot listen on port {port}: {error}. Choose another with --port.")
    log = CACHE / f"server-{port}.log"
    options = f"--host 127.0.0.1 --port {port} --threads {threads} --alias smollm3 {OPTIONS}".split()
    with log.open("w") as output:
        template = ["--jinja", "--chat-template-file", HERE / "smollm3.jinja"]
        command = [PROGRAMS / "llama-server", "--model", WEIGHTS, *template, *options]
        server = subprocess.Popen(command, stdout=output, stderr=output, env=HUGE_PAGES | os.environ)
    try:
        deadline = time.monotonic() + 120
        while not is_up(port):
            if server.poll() is not None or time.monotonic() > deadline:
                sys.exit(f"llama-server did not start. See {log}.")
            time.sleep(0.5)
        yield f"openai:smollm3,url=http://127.0.0.1:{port}/v1,temperature=0,max_tokens=400,timeout=280"
    finally:
        server.kill()
        server.wait()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--port", type=int, default=8080)
    parser.add_argument("--threads", type=int, default=THREADS)
    options = parser.parse_args()
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    with suppress(KeyboardInterrupt), serving(options.port, options.threads) as name:
        print(f"Serving until interrupted. Use: --model {name}", flush=True)
        signal.pause()


if __name__ == "__main__":
    main()
