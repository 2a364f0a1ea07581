"""With no setting, a job is its user's alone."""

import asyncio
import importlib.util
import os
import stat
import tempfile
from pathlib import Path

import pytest
from jobs.programs import COUNTER, all_end, all_reach

import aiocoll
from aiocoll._engine import HAS_TLS

NOBODY = 65534
needs_root = pytest.mark.skipif(os.geteuid() != 0, reason="becoming another user needs root")
AS_NOBODY = f"""
    import encodings.idna, hashlib, tempfile
    os.setgroups([]), os.setgid({NOBODY}), os.setuid({NOBODY})
"""
LAUNCHERS = {
    "by hand": {"RANK": 0, "WORLD_SIZE": 1},
    "mpirun": {"OMPI_COMM_WORLD_RANK": 0, "OMPI_COMM_WORLD_SIZE": 1, "PMIX_NAMESPACE": "job@1"},
    "Slurm": {"SLURM_PROCID": 0, "SLURM_NTASKS": 1, "SLURM_JOB_ID": 7},
}


@pytest.fixture
def config(tmp_path, monkeypatch):
    monkeypatch.delenv("AIOCOLL_TOKEN", raising=False)
    monkeypatch.setenv("XDG_CONFIG_HOME", str(folder := tmp_path / "config"))
    return folder / "aiocoll"


@pytest.fixture
def nobodys_home():
    with tempfile.TemporaryDirectory() as folder:
        os.chown(folder, NOBODY, NOBODY)
        yield folder


@needs_root
@pytest.mark.parametrize("launcher", LAUNCHERS)
async def test_another_user_who_starts_a_job_on_the_same_port_is_kept_out(launcher, programs, config, nobodys_home):
    owner = await programs.start(**LAUNCHERS[launcher])
    await all_reach(1, owner)
    other = await programs.start(AS_NOBODY + COUNTER, XDG_CONFIG_HOME=nobodys_home, **LAUNCHERS[launcher])
    verdict = await other.until("AuthError: .*|entered")
    assert "another user's job" in verdict[0] and f"copy {nobodys_home}/aiocoll/token" in verdict[0]
    await all_end(programs, owner)
    assert "size 2" not in owner.output


@pytest.mark.skipif(not HAS_TLS, reason="aiocoll was built without OpenSSL")
@pytest.mark.parametrize("variables", [{}, {"AIOCOLL_TOKEN": "secret"}, {"AIOCOLL_ENCRYPT": 0}], ids=str)
async def test_arrays_can_be_read_between_hosts_only_on_a_trusted_network(variables, programs, hosts):
    source = """
        async def main():
            async with aiocoll.init() as group:
                await group.broadcast(np.frombuffer(b"the weights" * 1000, "uint8").copy())
                await group.all_gather_object("an object")
                await group.store.set("key", "a stored value")
                await group.barrier()
        asyncio.run(main())
    """
    await programs.capture(hosts)
    job = {"WORLD_SIZE": 2, "MASTER_ADDR": hosts.address(0), **variables}
    for rank in [await programs.start(source, on=hosts.command(rank), RANK=rank, **job) for rank in range(2)]:
        await rank.finish()
    last = f"import socket; socket.socket(type=socket.SOCK_DGRAM).sendto(b'the end', ('{hosts.address(0)}', 9))"
    await (await programs.command("-c", last, on=hosts.command(1))).finish()
    while b"the end" not in (capture := (programs.folder / "capture").read_bytes()):
        await asyncio.sleep(0.01)
    seen = [secret in capture for secret in (b"the weights", b"an object", b"a stored value")]
    assert seen == ["AIOCOLL_ENCRYPT" in variables] * 3


@pytest.mark.skipif(not importlib.util.find_spec("torch"), reason="needs torch")
async def test_the_torch_backend_posts_no_token(programs, config):
    """The notice in torch's file leads to the job's store, which lets in nobody who has only read that file."""
    source = """
        import logging, torch.distributed as dist, aiocoll.torch
        logging.basicConfig(level=logging.INFO)
        dist.init_process_group("aiocoll", f"file://{os.getcwd()}/meeting", rank=int(os.environ["RANK"]), world_size=2)
        input()
    """
    first, _ = await programs.ranks(2, source)
    port = int((await first.until(r"aiocoll status \S+:(\d+)"))[1])
    posted = (programs.folder / "meeting").read_bytes().decode("latin-1")
    for word in {word for word in posted.split('"') if word.isalnum()}:
        with pytest.raises(aiocoll.AuthError):
            await aiocoll.connect_store("127.0.0.1", port, word)
    assert str(port) in posted and (config / "token").read_text().strip() not in posted


async def test_processes_that_race_to_make_the_token_get_the_same(programs, config):
    source = """
        from aiocoll._net.credentials import find_credentials
        print("ready"), input(), print(find_credentials().token)
    """
    racers = [await programs.start(source) for _ in range(8)]
    for racer in racers:
        await racer.until("ready")
    for racer in racers:
        racer.process.stdin.write(b"\n")
    tokens = {(await racer.finish()).split()[-1] for racer in racers}
    assert tokens == {(config / "token").read_text().strip()} and len(tokens.pop()) == 64
    assert [(path.name, stat.S_IMODE(path.stat().st_mode)) for path in config.iterdir()] == [("token", 0o600)]


async def test_a_token_is_the_same_however_it_was_copied_and_a_blank_one_is_none(config, monkeypatch):
    async with aiocoll.serve_store("127.0.0.1", 0) as server:
        token = (config / "token").read_text()
        (config / "token").write_text(f"\ufeff{token.strip()}\r\n")
        for variable, argument in (token, None), ("", " "), ("other", token):
            monkeypatch.setenv("AIOCOLL_TOKEN", variable)
            await (await aiocoll.connect_store("127.0.0.1", server.port, argument)).close()


@pytest.mark.parametrize(
    ("spoil", "complaint"),
    [
        (lambda path: path.chmod(0o640), r"other users can read .*mode 0640.*chmod 600"),
        (lambda path: path.write_text("\n"), "is empty"),
        (lambda path: (path.unlink(), path.mkdir()), "cannot read"),
        pytest.param(lambda path: os.chown(path, NOBODY, NOBODY), "belongs to another user", marks=needs_root),
    ],
)
async def test_a_token_that_is_not_private_is_refused_where_it_would_be_used(spoil, complaint, config):
    await (await aiocoll.serve_store("127.0.0.1", 0)).close()
    spoil(config / "token")
    with pytest.raises(aiocoll.AuthError, match=complaint):
        aiocoll.init("tcp://127.0.0.1:1", rank=0, world_size=1)
    await (await aiocoll.serve_store("127.0.0.1", 0, "given")).close()


async def test_aiocoll_run_on_one_machine_does_without_a_token_that_others_can_read(programs, config):
    await (await aiocoll.serve_store("127.0.0.1", 0)).close()
    (config / "token").chmod(0o644)
    output = await (await programs.aiocoll("run", programs.script("print(os.environ['AIOCOLL_TOKEN'])"))).finish()
    assert "chmod 600" in output and (config / "token").read_text() not in output


async def test_without_a_home_only_a_job_under_aiocoll_run_on_one_machine_starts(programs, config, monkeypatch):
    monkeypatch.setenv("XDG_CONFIG_HOME", "/proc/no-home")
    advice = "cannot make this user's token in /proc/no-home/aiocoll/token"
    assert advice in await (await programs.start(RANK=0, WORLD_SIZE=1)).finish(1)
    example = Path(__file__).parents[2] / "examples/all_reduce.py"
    several = await programs.aiocoll("run", "--store", f"127.0.0.1:{programs.port}", "--job", "a", example)
    assert advice in await several.finish(1) and "Traceback" not in several.output
    await (await programs.aiocoll("run", "-n", 2, example)).finish()
