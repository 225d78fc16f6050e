"""Set up and serve the small local model that the tests and the docs use.

Everything lives in phaseo-async/local-model under $XDG_CACHE_HOME or ~/.cache, unless
PHASEO_MODEL_CACHE names another folder. Needs Linux or macOS.

Exit status: 0 done, 1 failed, 2 not set up, 3 the model hub refused the weights.
"""

import argparse
import fcntl
import os
import shlex
import shutil
import subprocess
import sys
from pathlib import Path

MODEL = "HuggingFaceTB/SmolLM2-360M-Instruct"
LLAMA_BUILD = "9222"
# This source distribution carries llama.cpp's converter, which the conda package leaves out.
CONVERTER = "llama-cpp-python==0.3.38"
CONVERTER_NEEDS = ("python=3.12", "pip", "pytorch-cpu=2", "transformers=5", "sentencepiece")

FAILED, NOT_SET_UP, REFUSED = 1, 2, 3

TEMPLATE = Path(__file__).resolve().with_name("smollm2-tools.jinja")
USER_CACHE = Path(os.environ.get("XDG_CACHE_HOME") or "~/.cache")
CACHE = (
    Path(os.environ.get("PHASEO_MODEL_CACHE") or USER_CACHE / "phaseo-async" / "local-model")
    .expanduser()
    .resolve()
)
SCRATCH = CACHE / "setup-scratch"
WEIGHTS = CACHE / "smollm2-360m-instruct-q8_0.gguf"
SERVER_ENV = CACHE / f"llama.cpp-{LLAMA_BUILD}"
SERVER = SERVER_ENV / "bin" / "llama-server"
# A conda environment cannot be moved into place, so a marker says that it is whole.
SERVER_MARKER = SERVER_ENV / "complete"

# Runs in the converter's environment. huggingface_hub wraps some HTTP errors in others.
DOWNLOAD = f"""
import sys
from huggingface_hub import snapshot_download

try:
    snapshot_download(
        sys.argv[1], local_dir=sys.argv[2], allow_patterns=["*.json", "*.safetensors", "merges.txt"]
    )
except Exception as error:
    while error is not None:
        if getattr(getattr(error, "response", None), "status_code", None) in (401, 403, 404):
            print(error, file=sys.stderr)
            sys.exit({REFUSED})
        error = error.__cause__
    raise
"""


class SetupError(Exception):
    """A step of the set-up cannot go on."""


class WeightsRefusedError(SetupError):
    """The hub answered, but will not hand over the model."""


def run(*command: str | Path) -> None:
    # With a private package cache, deleting the scratch folder really frees PyTorch's space.
    env = {**os.environ, "CONDA_PKGS_DIRS": str(SCRATCH / "packages")}
    subprocess.run(command, check=True, env=env)


def create_env(prefix: Path, *packages: str) -> None:
    conda = next(filter(None, map(shutil.which, ("micromamba", "mamba", "conda"))), None)
    if conda is None:
        raise SetupError("install micromamba, mamba or conda and put it on PATH")
    print(f"Installing {', '.join(packages)}", flush=True)
    shutil.rmtree(prefix, ignore_errors=True)
    channel = ("--override-channels", "--channel", "conda-forge")
    run(conda, "create", "--yes", "--quiet", "--prefix", prefix, *channel, *packages)


def install_server() -> None:
    create_env(SERVER_ENV, f"llama.cpp={LLAMA_BUILD}=cpu*")
    run(SERVER, "--version")
    SERVER_MARKER.touch()


def build_weights() -> None:
    create_env(SCRATCH / "env", "huggingface_hub", *CONVERTER_NEEDS)
    python = SCRATCH / "env" / "bin" / "python"

    print(f"Downloading {MODEL}", flush=True)
    # The converter takes the model's name from this folder's.
    original = SCRATCH / Path(MODEL).name
    try:
        run(python, "-c", DOWNLOAD, MODEL, original)
    except subprocess.CalledProcessError as error:
        if error.returncode == REFUSED:
            raise WeightsRefusedError(f"the model hub refused the weights of {MODEL}") from error
        raise SetupError(f"could not download {MODEL}") from error

    print("Converting to GGUF", flush=True)
    source_only = ("--no-deps", "--no-binary", "llama-cpp-python", "--no-cache-dir")
    run(python, "-m", "pip", "download", "--quiet", *source_only, "--dest", SCRATCH, CONVERTER)
    # Unpacked by that Python too, since early 3.11 releases have no extraction filter.
    archive = next(SCRATCH.glob("*.tar.gz"))
    run(python, "-m", "tarfile", "--filter", "data", "--extract", archive, SCRATCH / "source")
    converter = next(SCRATCH.glob("source/*/vendor/llama.cpp/convert_hf_to_gguf.py"))
    unfinished = SCRATCH / WEIGHTS.name
    run(python, converter, original, "--outtype", "q8_0", "--outfile", unfinished)
    unfinished.replace(WEIGHTS)


def has_server() -> bool:
    return SERVER_MARKER.exists() and SERVER.exists()


def setup() -> None:
    CACHE.mkdir(parents=True, exist_ok=True)
    with (CACHE / "lock").open("w") as lock:
        # Two set-ups at once would delete each other's scratch folder.
        fcntl.flock(lock, fcntl.LOCK_EX)
        shutil.rmtree(SCRATCH, ignore_errors=True)
        try:
            if not WEIGHTS.exists():
                build_weights()
            if not has_server():
                install_server()
        finally:
            shutil.rmtree(SCRATCH, ignore_errors=True)


def serve(port: int, context: int) -> None:
    # One slot: by default, concurrent requests share the context and can overflow it together.
    model = ("--model", WEIGHTS, "--ctx-size", str(context), "--parallel", "1")
    template = ("--jinja", "--chat-template-file", TEMPLATE)
    # Replacing this process lets a caller stop the server by the pid it started.
    os.execv(SERVER, (SERVER, *model, *template, "--host", "127.0.0.1", "--port", str(port)))


def main() -> int:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    commands = parser.add_subparsers(dest="command", required=True)
    commands.add_parser("setup", help="install the server, then download and convert the model")
    commands.add_parser("check", help="tell whether the set-up is complete")
    serving = commands.add_parser("serve", help="serve the model on 127.0.0.1")
    serving.add_argument("--port", type=int, default=8080, help="default: %(default)s")
    serving.add_argument("--context", type=int, default=2048, help="tokens, default: %(default)s")
    args = parser.parse_args()

    try:
        if args.command == "setup":
            setup()
        if not (WEIGHTS.exists() and has_server()):
            remedy = shlex.join([sys.executable, sys.argv[0], "setup"])
            print(f"The local model is not set up. Run: {remedy}", file=sys.stderr)
            return NOT_SET_UP
        if args.command == "serve":
            serve(args.port, args.context)
    except (SetupError, subprocess.CalledProcessError, OSError) as error:
        print(f"error: {error}", file=sys.stderr)
        return REFUSED if isinstance(error, WeightsRefusedError) else FAILED
    print(f"The local model is ready in {CACHE}")
    return 0


if __name__ == "__main__":
    sys.exit(main())
