"""A certificate database for Chromium, which reads no bundle and no variable, only ~/.pki/nssdb.

NSS itself writes it. Chromium needs that library too, so where it is missing there is nothing to do.
"""

import ctypes
import hashlib
import os
import tempfile
from base64 import b64decode
from collections.abc import Sequence
from pathlib import Path

FOLDER = ".pki/nssdb"


class _Pointer(ctypes.c_void_p):
    """As a result, ctypes leaves a subclass whole, where it would turn c_void_p into an int."""


class _Item(ctypes.Structure):
    _fields_ = (("type", ctypes.c_int), ("data", ctypes.c_char_p), ("length", ctypes.c_uint))


def database(certificates: Sequence[bytes]) -> dict[str, bytes]:
    """The files of a database that trusts these PEM certificates for TLS servers."""
    if not certificates:
        return {}
    try:
        nss = ctypes.CDLL("libnss3.so")
    except OSError:
        return {}
    for function in (nss.PK11_GetInternalKeySlot, nss.CERT_GetDefaultCertDB, nss.CERT_NewTempCertificate):
        function.restype = _Pointer
    # In memory if possible: SQLite waits for the disk at every step.
    with tempfile.TemporaryDirectory(dir="/dev/shm" if os.access("/dev/shm", os.W_OK) else None) as folder:
        if nss.NSS_InitReadWrite(os.fsencode(f"sql:{folder}")):
            return {}
        slot, store, trust = nss.PK11_GetInternalKeySlot(), nss.CERT_GetDefaultCertDB(), (ctypes.c_uint * 3)()
        nss.PK11_InitPin(slot, None, b"")
        nss.CERT_DecodeTrustString(trust, b"C,,")
        for pem in certificates:
            der = b64decode(pem.split(b"-----")[2])
            name = b"egressguard " + hashlib.sha256(der).hexdigest()[:16].encode()
            if added := nss.CERT_NewTempCertificate(store, ctypes.byref(_Item(0, der, len(der))), None, 0, 1):
                nss.PK11_ImportCert(slot, added, ctypes.c_ulong(0), name, 0)
                nss.CERT_ChangeCertTrust(store, added, trust)
                nss.CERT_DestroyCertificate(added)
        nss.PK11_FreeSlot(slot)
        nss.NSS_Shutdown()
        return {path.name: path.read_bytes() for path in Path(folder).glob("*.db")}
