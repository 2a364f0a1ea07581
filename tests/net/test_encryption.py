import asyncio
import itertools
import os
import shutil
import socket
import ssl
import struct
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
from control_support import clear_launcher_variables
from relay import relayed_ranks

import aiocoll
from aiocoll import _engine
from aiocoll._net import credentials, handshake
from aiocoll._net.bookmarks import StoreAccess
from aiocoll._net.credentials import Credentials
from aiocoll._runtime import endpoint
from aiocoll._runtime.inquiry import Inquiry
from aiocoll.testing import run_in_loop

pytestmark = pytest.mark.skipif(not _engine.HAS_TLS, reason="aiocoll was built without OpenSSL")

SECRETS = [f"this {what} is for the job's eyes only".encode() for what in ("array", "message", "value", "reason")]
TLS_RECORD, OPENING, GREETING = struct.Struct("!BHH"), 42, 51
HANDSHAKE, APPLICATION_DATA = 22, 23
CHOSE_TLS_1_3, CHOSE_THE_SHARED_KEY = bytes.fromhex("002b00020304"), bytes.fromhex("002900020000")  # RFC 8446, 4.2


@pytest.fixture
def plain(monkeypatch):
    clear_launcher_variables(monkeypatch)


def records(stream):
    """The kind and the body of each, if the stream is nothing but TLS after the fixed start of our own handshake."""
    at = 0
    if stream.startswith(handshake.MAGIC):
        at = GREETING if stream[10:14] in (b"rank", b"stor") else OPENING
    while at < len(stream):
        kind, version, size = TLS_RECORD.unpack_from(stream, at)
        assert 20 <= kind <= APPLICATION_DATA and version >> 8 == 3
        yield kind, stream[(at := at + TLS_RECORD.size) : (at := at + size)]


@pytest.mark.parametrize("mode", ["plain", "encrypted", "default"])
async def test_a_relay_on_loopback_sees_the_jobs_data_only_with_encryption_off(mode, plain, monkeypatch):
    monkeypatch.setenv("AIOCOLL_ENCRYPT", {"plain": "0", "encrypted": "1", "default": ""}[mode])
    array, message, value, reason = SECRETS
    async with relayed_ranks(2, monkeypatch) as (relay, (first, second)):
        x = np.frombuffer(array, "uint8")
        _, got = await asyncio.gather(first.broadcast(x), second.broadcast(np.empty_like(x)))
        _, heard = await asyncio.gather(second.send_object(message, 0), first.recv_object(1))
        await first.store.set("key", value)
        assert [got.tobytes(), heard, await second.store.get("key")] == SECRETS[:3]
        first.abort(reason.decode())  # which goes over the control channel
        assert reason.decode() in str(await second.wait_broken())
    assert [any(secret in stream for stream in relay.streams) for secret in SECRETS] == [mode == "plain"] * 4
    if mode != "plain":
        hellos = [body for stream in relay.streams for kind, body in records(stream) if kind == HANDSHAKE]
        answers = [hello for hello in hellos if hello[0] == 2]
        assert len(answers) >= 5  # twice the store, the channel and two links; a slow store is also dialled again
        assert all(CHOSE_TLS_1_3 in hello and CHOSE_THE_SHARED_KEY in hello for hello in answers)
        assert all(len(hello) > 2 * 32 + 40 for hello in answers), "there is no room for a key share"


def flip_once(offset, least):
    """A bit of the first piece of at least that size."""

    def alter(_, data):
        if flipped or len(data) < least:
            return data
        flipped.append(changed := bytearray(data))
        changed[offset] ^= 0x10
        return changed

    flipped = []
    return alter


@pytest.mark.parametrize("offset", [0, 2, 5, 40, 80, 500, -1])
@pytest.mark.parametrize("length", [1000, 1 << 20])
async def test_a_flipped_bit_is_an_error_and_the_ranks_recover(offset, length, encrypted, monkeypatch):
    async def rank(group):
        await group.barrier()
        relay.alter = alter
        with pytest.raises(aiocoll.PeerLostError, match=r"link between .* bytes had been changed"):
            assert (await group.all_reduce(np.ones(length)) == 2).all()
            await group.barrier()
        group = await group.recover()
        assert (await group.all_reduce(np.ones(length)) == 2).all()

    alter = flip_once(offset, 4000)
    async with relayed_ranks(2, monkeypatch) as (relay, groups):
        await asyncio.gather(*map(rank, groups))


async def test_a_flipped_bit_never_reaches_the_store(encrypted, monkeypatch):
    async with relayed_ranks(2, monkeypatch) as (relay, (first, second)):
        relay.alter = flip_once(1000, 4000)
        with pytest.raises(aiocoll.StoreError):
            await first.store.set("key", bytes(5000))
        assert not await second.store.delete("key")


async def test_a_flipped_bit_on_the_control_channel_is_sent_again_whole(encrypted, monkeypatch):
    async with relayed_ranks(2, monkeypatch) as (relay, (first, second)):
        relay.alter = flip_once(1000, 4000)
        first._local.control.tell("topic", bytes(5000), [1])
        assert "bytes had been changed" in str(await second.wait_broken())
        assert await second._runtime.thread.call(second._local.control.collect("topic", bytes, [0])) == {0: bytes(5000)}


async def test_data_stays_whole_as_keys_are_renewed_and_large_values_fill_the_sockets(encrypted):
    async def rank(group):
        for step in range(5):
            assert (await group.all_reduce(np.full(5 << 20, step)) == 2 * step).all()  # 200 MiB each way
        await group.store.set(str(group.rank), value)
        assert await group.store.get(str(1 - group.rank)) == value

    value = os.urandom(15 << 20)
    await run_in_loop(rank, 2, transport="tcp")


@pytest.mark.parametrize("settings", [(True, False), (None, True)])
async def test_ranks_that_differ_are_all_told_so(settings, port, plain):
    address = f"tcp://127.0.0.1:{port}"
    inits = (aiocoll.init(address, rank=rank, world_size=2, encrypt=each) for rank, each in enumerate(settings))
    for error in await asyncio.gather(*inits, return_exceptions=True):
        assert isinstance(error, aiocoll.AuthError) and f"encrypt={settings[1]} on rank 1" in str(error)


@pytest.mark.parametrize(("server", "client"), [*itertools.product([None, True, False], repeat=2)])
@pytest.mark.parametrize("leaves", [False, True])
async def test_a_connection_has_tls_if_either_end_wants_it(server, client, leaves, plain, monkeypatch):
    if leaves:
        monkeypatch.setattr(credentials, "stays_on_machine", lambda _: False)
    async with (
        aiocoll.serve_store("127.0.0.1", 0, encrypt=server) as serving,
        aiocoll.connect_store("127.0.0.1", serving.port, encrypt=client) as store,
    ):
        assert await store.add("key", 1) == 1
        wanted = True in (server, client) or (leaves and None in (server, client))
        assert bool(store._client.connection.channel.sock.tls) == wanted


async def test_without_openssl_only_what_leaves_the_machine_is_refused(plain, monkeypatch):
    monkeypatch.setattr(_engine, "HAS_TLS", False)
    assert await run_in_loop(lambda group: group.all_gather_object(1), 2, transport="tcp") == [[1, 1]] * 2
    monkeypatch.setattr(credentials, "stays_on_machine", lambda _: False)
    with pytest.raises(aiocoll.AuthError, match=r"built without OpenSSL.*libssl-dev.*AIOCOLL_ENCRYPT=0"):
        await run_in_loop(lambda group: group.barrier(), 2)
    monkeypatch.setenv("AIOCOLL_ENCRYPT", "0")
    assert await run_in_loop(lambda group: group.all_gather_object(1), 2, transport="tcp") == [[1, 1]] * 2


async def test_another_token_is_an_auth_error(plain):
    async with aiocoll.serve_store("127.0.0.1", 0, "ours", encrypt=True) as server:
        with pytest.raises(aiocoll.AuthError, match="another token"):
            await aiocoll.connect_store("127.0.0.1", server.port, "theirs", encrypt=True)
        async with aiocoll.connect_store("127.0.0.1", server.port, "ours", encrypt=True) as store:
            assert await store.add("key", 1) == 1


@pytest.mark.skipif(not shutil.which("openssl"), reason="needs the openssl command")
async def test_a_server_with_a_certificate_in_place_of_the_token_gets_nothing(tmp_path, plain):
    def impersonate():
        with listener.accept()[0] as sock:
            sock.recv(OPENING, socket.MSG_WAITALL)
            sock.sendall(struct.pack("!8sH8sB32s", handshake.MAGIC, handshake.VERSION, b"store", 6, b""))
            with pytest.raises(OSError), context.wrap_socket(sock, server_side=True, suppress_ragged_eofs=False) as tls:
                tls.recv(1)

    pem = tmp_path / "impostor.pem"
    making = f"req -x509 -newkey ed25519 -nodes -subj /CN=localhost -keyout {pem} -out {pem}"
    subprocess.run(["openssl", *making.split()], check=True, capture_output=True)
    (context := ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)).load_cert_chain(pem)
    with socket.create_server(("127.0.0.1", 0)) as listener:
        impostor = asyncio.ensure_future(asyncio.to_thread(impersonate))
        with pytest.raises(aiocoll.AuthError):
            await aiocoll.connect_store(*listener.getsockname(), "secret", encrypt=True)
        await impostor


async def test_nccl_is_refused_between_machines_since_it_cannot_encrypt(plain, monkeypatch):
    monkeypatch.setattr(endpoint, "machine_id", lambda: os.urandom(8).hex())
    with pytest.raises(
        ValueError, match=r"NCCL would carry GPU arrays between its machines in the clear.*encrypt=False"
    ):
        await run_in_loop(lambda group: group.barrier(), 2, backend="nccl")


ENTRANCES = [
    lambda **options: aiocoll.init("tcp://127.0.0.1:1", rank=0, world_size=1, **options),
    lambda **options: aiocoll.join("tcp://127.0.0.1:1", **options),
    lambda **options: aiocoll.serve_store("127.0.0.1", 0, **options),
    lambda **options: aiocoll.connect_store("127.0.0.1", 1, **options),
]


@pytest.mark.parametrize("enter", ENTRANCES)
def test_encryption_that_cannot_be_had_is_refused_at_the_call(enter, plain, monkeypatch):
    with pytest.raises(TypeError, match="True, False or None"):
        enter(encrypt="false", token="secret")
    monkeypatch.setenv("AIOCOLL_ENCRYPT", "tls")
    with pytest.raises(ValueError, match="AIOCOLL_ENCRYPT must be one of 1, true"):
        enter(token="secret")
    monkeypatch.setenv("AIOCOLL_ENCRYPT", " Yes ")
    monkeypatch.setattr(_engine, "HAS_TLS", False)
    with pytest.raises(ValueError, match="libssl-dev"):
        enter(token="secret")


@pytest.mark.parametrize(("encrypts", "said"), [("True", "[2.]"), ("rank == 0", "encrypt=False on rank 1")])
def test_under_aiocoll_run_the_program_decides(encrypts, said, tmp_path, plain):
    (script := tmp_path / "script.py").write_text(f"""
import os, numpy as np, aiocoll
async def main(rank):
    try:
        async with aiocoll.init(encrypt={encrypts}, transport="tcp") as group:
            print(await group.all_reduce(np.ones(1)))
    except aiocoll.AuthError as error:
        print(error)
aiocoll.run(main(int(os.environ["RANK"])))
""")
    assert subprocess.check_output([sys.executable, "-m", "aiocoll", "run", "-n2", script], text=True).count(said) == 2


@pytest.mark.parametrize("job_encrypts", [None, True])
async def test_a_newcomer_that_differs_is_told_so_and_an_inquirer_need_not_know(job_encrypts, port, plain):
    address = f"tcp://127.0.0.1:{port}"
    async with aiocoll.init(address, rank=0, world_size=1, token="secret", encrypt=job_encrypts):
        with pytest.raises(aiocoll.AuthError, match=f"the job has encrypt={job_encrypts}, and this process"):
            await aiocoll.join(address, token="secret", encrypt=not job_encrypts)
        (job,) = await Inquiry(None, 30).ask_store(StoreAccess("127.0.0.1", port, Credentials("secret")))
        assert [(member.rank, member.problem) for member in job.members] == [(0, None)]


def test_a_command_names_a_bad_variable_without_a_traceback(plain):
    env = os.environ | {"AIOCOLL_ENCRYPT": "tls"}
    ended = subprocess.run(
        [sys.executable, "-m", "aiocoll", "store", "--port=0"], env=env, capture_output=True, text=True
    )
    assert ended.returncode == 1 and ended.stderr.startswith("aiocoll store: AIOCOLL_ENCRYPT must be one of")


@pytest.mark.slow
@pytest.mark.timeout(900)
def test_a_build_without_openssl_trains_and_says_what_to_install(tmp_path):
    root, python = Path(__file__).parents[2], tmp_path / "bin/python"
    env = os.environ | {"VENV": str(tmp_path), "CMAKE_ARGS": "-DCMAKE_DISABLE_FIND_PACKAGE_OpenSSL=ON"}
    subprocess.run([root / "scripts/train"], env=env, check=True)
    asking = "import aiocoll; aiocoll.serve_store('127.0.0.1', 0, 'secret', encrypt=True)"
    assert "libssl-dev" in subprocess.run([python, "-c", asking], cwd=tmp_path, capture_output=True, text=True).stderr
