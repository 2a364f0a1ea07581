from pathlib import Path


async def finish(process):
    out, err = await process.communicate()
    return process.returncode, out.decode(), err.decode()


def state(pid):
    try:
        return Path(f"/proc/{pid}/stat").read_text().rpartition(")")[2].split()[0]
    except OSError:
        return "Z"


def alive(pid):
    return state(pid) != "Z"


def stopped(pid):
    return state(pid) == "T"
