"""The wheels of `scripts/wheels`, an sdist and a git URL, installed as users install them."""

import os
import re
import shlex
import shutil
import subprocess
import sys
import time
import zipfile
from pathlib import Path

import hosts as namespaces
import pytest

import aiocoll

pytestmark = [pytest.mark.slow, pytest.mark.timeout(1800)]

ROOT = Path(__file__).parents[1]
TOOLS = Path(os.environ.get("WHEEL_TOOLS") or ROOT / "build/wheels").resolve()
PYTHONS = "3.11", "3.12", "3.13", "3.14"
EXAMPLE_NEEDS = "scikit-learn", "tqdm"
GLIBC = {"libc.so.6", "libdl.so.2", "libm.so.6", "libpthread.so.0", "librt.so.1"}
ONLY_TLS_1_2 = """
openssl_conf = top
[top]
ssl_conf = ssl
[ssl]
system_default = policy
[policy]
MaxProtocol = TLSv1.2
"""


def run(*command, cwd=ROOT, **variables):
    env = {name: value for name, value in os.environ.items() if name != "PYTHONPATH"} | variables
    done = subprocess.run(list(map(str, command)), cwd=cwd, env=env, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


@pytest.fixture(scope="module")
def wheel_for(tmp_path_factory):
    """It builds each wheel once. With DIST set, it takes those that `scripts/wheels` has put there."""
    if not shutil.which("micromamba"):
        pytest.skip("building wheels needs micromamba")
    dist = Path(os.environ.get("DIST") or tmp_path_factory.mktemp("dist")).resolve()

    def wheel_for(python):
        pattern = f"aiocoll-*-cp{python.replace('.', '')}-manylinux_2_28_*.whl"
        if not any(dist.glob(pattern)):
            run(ROOT / "scripts/wheels", python, DIST=str(dist))
        (wheel,) = dist.glob(pattern)
        return wheel

    return wheel_for


def install(python, folder, *packages):
    run(python, "-m", "venv", folder / "venv")
    run(folder / "venv/bin/pip", "install", "--quiet", *packages, cwd=folder)
    return folder / "venv/bin"


def check_the_main_job(tools, folder):
    ranks = tools / "aiocoll", "run", "-n", 4
    assert "ranks: True" in run(*ranks, ROOT / "examples/train_digits.py", cwd=folder)
    script = folder / "hook.py"
    script.write_text("import importlib.metadata as m; print(m.entry_points(group='torch.backends'))")
    assert "aiocoll_run" in run(*ranks, script, cwd=folder)


@pytest.mark.parametrize("source", ["sdist", "git"])
def test_a_build_from_source_runs_the_main_job(source, tmp_path):
    if source == "git":
        package = f"git+file://{ROOT}"
    else:
        run(sys.executable, "-m", "build", "--sdist", "--outdir", tmp_path / "dist")
        (package,) = (tmp_path / "dist").iterdir()
    check_the_main_job(install(sys.executable, tmp_path, package, *EXAMPLE_NEEDS), tmp_path)
    assert any((tmp_path / "venv").rglob("aiocoll/py.typed"))


@pytest.mark.parametrize("python", PYTHONS)
def test_a_wheel_is_whole_and_keeps_its_libraries_to_itself(python, wheel_for, tmp_path):
    wheel = wheel_for(python)
    verdict = " ".join(run(TOOLS / "compiler/bin/auditwheel", "show", wheel).split())
    assert int(re.search(r'consistent with the following platform tag: "manylinux_2_(\d+)_', verdict)[1]) <= 28
    with zipfile.ZipFile(wheel) as archive:
        archive.extractall(tmp_path)
    needed = [name for name in run("git", "ls-files", "aiocoll").split() if not name.endswith((".cpp", ".h"))]
    assert [name for name in needed if not (tmp_path / name).exists()] == []
    assert "Apache License" in next(tmp_path.glob("*.dist-info/licenses/openssl/LICENSE.txt")).read_text()
    assert any(tmp_path.glob("*.dist-info/licenses/nanobind/LICENSE"))
    (engine,) = tmp_path.rglob("*.so*")
    (readelf,), (nm,) = (TOOLS.glob(f"compiler/bin/*-gnu-{tool}") for tool in ("readelf", "nm"))
    assert run(nm, "--dynamic", "--defined-only", "--just-symbols", engine).split() == ["PyInit_native"]
    layout = run(readelf, "--dynamic", "--sections", engine)
    assert set(re.findall(r"Shared library: \[(lib.*)\]", layout)) <= {*GLIBC, "libgcc_s.so.1"}
    assert not re.search("RPATH|RUNPATH|symtab", layout)


@pytest.mark.parametrize("python", PYTHONS)
async def test_a_wheel_trains_and_encrypts_whatever_the_host_has_configured(python, wheel_for, tmp_path, encrypted):
    wheel = wheel_for(python)
    tools = install(TOOLS / python / "bin/python", tmp_path, "--only-binary=:all:", wheel, *EXAMPLE_NEEDS)
    check_the_main_job(tools, tmp_path)
    (tmp_path / "openssl.cnf").write_text(ONLY_TLS_1_2)
    async with aiocoll.serve_store("127.0.0.1", 0) as server:  # of this build, which has the system's OpenSSL
        program = f"""
import ssl, aiocoll
assert ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT).maximum_version is ssl.TLSVersion.TLSv1_2
async def main():
    async with aiocoll.connect_store("127.0.0.1", {server.port}, encrypt=True) as store:
        print(await store.add("key", 7))
aiocoll.run(main())
"""
        assert run(tools / "python", "-c", program, cwd=tmp_path, OPENSSL_CONF=str(tmp_path / "openssl.cnf")) == "7\n"


@pytest.fixture
def old_debian():
    if not (namespaces.available() and shutil.which("debootstrap")):
        pytest.skip("needs root and debootstrap")
    if not (root := TOOLS / "bullseye").exists():
        run("debootstrap", "--variant=minbase", "bullseye", partial := root.with_suffix(".partial"))
        partial.rename(root)
    return root


def test_a_wheel_works_on_an_old_debian_with_no_compiler(wheel_for, old_debian, tmp_path):
    def inside(command):
        """There is no network, and of this machine only a Python, and this test's folder as /mnt."""
        binds = {TOOLS / "3.11": "opt", tmp_path: "mnt", "/dev": "dev", "/proc": "proc", "/sys": "sys"}
        steps = [["mount", "--rbind", str(source), str(old_debian / target)] for source, target in binds.items()]
        environment = ["env", "-i", "-C", "/mnt", "HOME=/mnt", "PATH=/mnt/venv/bin:/opt/bin:/usr/bin:/bin"]
        environment += ["OPENSSL_CONF=/opt/ssl/openssl.cnf"]  # for that Python's `openssl` command, which has moved
        steps += [["ip", "link", "set", "lo", "up"], ["chroot", str(old_debian), *environment, "sh", "-c", command]]
        isolated = "unshare", "--net", "--pid", "--mount-proc", "--kill-child"
        return run(*isolated, "sh", "-c", " && ".join(map(shlex.join, steps)))

    wheel = wheel_for("3.11")
    others = *EXAMPLE_NEEDS, "pytest", "pytest-asyncio", "pytest-timeout", "torch==2.13.0"
    tags = [f"manylinux{each}_{os.uname().machine}" for each in (2014, *(f"_2_{minor}" for minor in range(17, 32)))]
    download = TOOLS / "3.11/bin/python", "-m", "pip", "download", "--only-binary=:all:", "--dest", tmp_path / "wheels"
    run(*download, *(f"--platform={tag}" for tag in tags), wheel, *others)
    for folder in "examples", "tests":
        shutil.copytree(ROOT / folder, tmp_path / folder, ignore=shutil.ignore_patterns("__pycache__"))
    shutil.copy(ROOT / "pyproject.toml", tmp_path)

    assert inside("for each in cc c++ gcc g++ clang; do command -v $each; done; python -m venv venv") == ""
    pip, began = "pip install --no-index --find-links wheels", time.monotonic()
    inside(f"{pip} wheels/{wheel.name}")
    print(f"aiocoll and its dependencies took {time.monotonic() - began:.1f} s to install")
    inside(f"{pip} --no-compile {' '.join(others)}")
    assert "ranks: True" in inside("aiocoll run -n 4 examples/train_digits.py")
    for modules in "ssl, torch, aiocoll._engine", "aiocoll._engine, ssl, torch":
        testing = f"import {modules}, pytest; raise SystemExit(pytest.main())"
        summary = inside(f"python -c '{testing}' -q tests/net/test_encryption.py tests/net/test_handshake.py")
        print(f"import {modules}: {summary.splitlines()[-1]}")
        assert "skipped" not in summary
