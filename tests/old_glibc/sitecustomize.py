"""With this folder on PYTHONPATH, a Python lacks what conda-forge's does for being built against glibc 2.17.

The names are those of Linux that Python 3.11 on Debian 12 has, and conda-forge's 3.12 or 3.14 does not.
"""

import fnmatch
import importlib

MISSING = {
    "os": ["MFD_*", "P_PIDFD", "RWF_*", "copy_file_range", "memfd_create", "pidfd_open"],
    "fcntl": ["F_ADD_SEALS", "F_GET_SEALS", "F_SEAL_*"],
    "mmap": ["MADV_FREE"],
    "select": ["EPOLLEXCLUSIVE"],
    "signal": ["pidfd_send_signal"],
    "socket": ["IPPROTO_MPTCP", "IPV6_DONTFRAG", "IPV6_*PATHMTU", "SO_INCOMING_CPU", "TCP_NOTSENT_LOWAT"],
}

if __name__ == "sitecustomize":
    for module_name, patterns in MISSING.items():
        module = importlib.import_module(module_name)
        for pattern in patterns:
            for name in fnmatch.filter(dir(module), pattern):
                delattr(module, name)
                if name in getattr(module, "__all__", ()):
                    module.__all__.remove(name)
