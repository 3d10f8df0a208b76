"""The script that compiles for `jit.Target.build`, whose request it reads from standard input.

It is a process of its own so that the lock belongs to whoever runs the compilers: it dies with
them, no forked worker inherits it, and the user's environment stays as it is. Those who wait for
the lock have not imported torch, so they take little memory. Errors go to standard output.
"""

import json
import os
import shutil
import sys
from pathlib import Path
from typing import Any


def _main() -> int:
    request = json.load(sys.stdin)
    sys.path[:] = request["python_path"]
    from filelock import FileLock, Timeout

    binary, title = Path(request["binary"]), f"the {request['title']}"
    binary.parent.mkdir(exist_ok=True)
    lock = FileLock(binary.parent / "builder.lock")
    try:
        lock.acquire(timeout=0)
    except Timeout:
        _say(f"waiting for another process to build {title}")
        lock.acquire()
    try:
        if not binary.exists():
            _say(f"building {title} in {binary.parent}, which can take a few minutes")
            _publish(_compile(request, binary.parent / "work"), binary)
    except Exception as error:
        report = str(error)  # from ninja, it begins with every command that went well
        print(report[report.index("FAILED:") :] if "FAILED:" in report else repr(error))
        return 1
    finally:
        lock.release()
    return 0


def _compile(request: dict[str, Any], work: Path) -> Path:
    import pybind11
    from torch.utils import cpp_extension

    sources = _copy_sources(request, work / "csrc")
    (work / "lock").unlink(missing_ok=True)  # torch waits for ever on one that a killed build left
    # torch does not quote this path for the linker, so give it one that cannot hold a space.
    _link(work / "torch_lib", cpp_extension.TORCH_LIB_PATH)
    cpp_extension.TORCH_LIB_PATH = "torch_lib"
    # These precede torch's headers, whose own copy of pybind11 refuses the stable ABI.
    headers = [str(work / "csrc"), *([pybind11.get_include()] if request["is_stable"] else [])]
    if request["name"] == "cuda":
        headers.append(request["cuda_include"])
        _link(work / "libcudart.so", request["cuda_runtime_library"])  # torch asks for -lcudart
    module = cpp_extension.load(
        f"_{request['name']}",
        sources,
        extra_cflags=request["cxx_flags"],
        extra_cuda_cflags=request["nvcc_flags"],
        extra_include_paths=headers,
        extra_ldflags=["-L."],
        build_directory=str(work),
    )
    return Path(module.__file__)


def _link(link: Path, target: str) -> None:
    link.unlink(missing_ok=True)
    link.symlink_to(target)


def _copy_sources(request: dict[str, Any], copies: Path) -> list[str]:
    """Write the files that differ from the last build's, and return the ones to compile.

    ninja goes by modification times, which an unpacked archive can set back; on these copies they
    follow the content. It also lets us rename: torch names objects without the source's folder.
    """

    def write(name: str, copy: Path) -> str:
        original = json.dumps(str(Path(request["csrc"], name)), ensure_ascii=False)
        text = f"#line 1 {original}\n{request['texts'][name]}".encode()  # for error messages
        if not copy.exists() or copy.read_bytes() != text:
            copy.parent.mkdir(parents=True, exist_ok=True)
            copy.write_bytes(text)
        return str(copy)

    plain = {write(name, copies / name) for name in request["texts"]}
    units = [
        write(name, (copies / name).with_name(name.replace("/", "-")))
        for name in request["sources"]
    ]
    for path in copies.rglob("*"):
        if path.is_file() and str(path) not in {*plain, *units}:
            path.unlink()
    return units


def _publish(linked: Path, binary: Path) -> None:
    """Make `binary` appear all at once, and drop those of earlier sources."""
    os.replace(shutil.copy(linked, binary.with_suffix(".partial")), binary)
    sources = binary.name.split("-")[0]
    for other in binary.parent.glob("*.so"):
        if not other.name.startswith(sources):
            other.unlink()


def _say(news: str) -> None:
    sys.stderr.write(f"complexnorm: {news}\n")


if __name__ == "__main__":
    sys.exit(_main())
