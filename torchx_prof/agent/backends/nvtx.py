"""An NVTX client in ctypes, which attaches to the library that nsys names in the environment.

CPU builds of torch have no NVTX, and new releases of the `nvtx` package record nothing under an older nsys.
Any number of clients can attach to one tool, so the program's own NVTX is not affected.
"""

from __future__ import annotations

import ctypes
import functools
from collections.abc import Callable
from ctypes import CFUNCTYPE, POINTER, c_char_p, c_int, c_size_t, c_uint16, c_uint32, c_uint64, c_void_p
from typing import Any

from torchx_prof.agent.backends.nsys_attachment import forked
from torchx_prof.nsys import INJECTION_VARIABLE

# Numbers from the NVTX 3 ABI. The tool fills in one table of function pointers for each module.
_VERSION = 3
_CALLBACKS_EXPORT, _VERSION_EXPORT = 1, 3
_CORE, _DOMAINS = 1, 5
_TABLE_SIZES = {_CORE: 16, 2: 9, 3: 15, 4: 7, _DOMAINS: 16, 6: 7}
_TEXT_MESSAGE, _REGISTERED_MESSAGE = 1, 3
_INT64_PAYLOAD = 2

_GetTable = CFUNCTYPE(c_int, c_int, POINTER(c_void_p), POINTER(c_uint32))
_SetVersion = CFUNCTYPE(None, c_uint32)
_GetExport = CFUNCTYPE(c_void_p, c_uint32)


class _Callbacks(ctypes.Structure):
    _fields_ = (("size", c_size_t), ("get_table", _GetTable))


class _VersionInfo(ctypes.Structure):
    _fields_ = (("size", c_size_t), ("version", c_uint32), ("reserved", c_uint32), ("set", _SetVersion))


class _Attributes(ctypes.Structure):
    _fields_ = (
        ("version", c_uint16),
        ("size", c_uint16),
        ("category_and_colour", c_uint32 * 3),
        ("payload_type", c_int),
        ("reserved", c_int),
        ("payload", ctypes.c_int64),
        ("message_type", c_int),
        ("message", c_void_p),
    )


class Nvtx:
    def __init__(self, path: str | None) -> None:
        if not path:
            raise RuntimeError(f"this process is not under nsys, or lost the variable {INJECTION_VARIABLE}")
        self._slots = {module: (c_void_p * size)() for module, size in _TABLE_SIZES.items()}
        self._tables = {module: _addresses(slots) for module, slots in self._slots.items()}
        self._exports = {
            _CALLBACKS_EXPORT: _Callbacks(ctypes.sizeof(_Callbacks), _GetTable(self._get_table)),
            _VERSION_EXPORT: _VersionInfo(ctypes.sizeof(_VersionInfo), _VERSION, 0, _SetVersion(int)),
        }
        self._get_export_pointer = _GetExport(self._get_export)
        # The tool keeps pointers into this object for as long as the process lives.
        ctypes.pythonapi.Py_IncRef(ctypes.py_object(self))
        if not ctypes.CDLL(path).InitializeInjectionNvtx2(self._get_export_pointer):
            why = "it was forked; start it with `spawn`" if forked() else "nsys did not answer as it started"
            raise RuntimeError(f"nsys does not record this process, since {why}")

        self.start = self._function(_CORE, 5, c_uint64, c_char_p)
        self.end = self._function(_CORE, 7, None, c_uint64)
        self.push = self._function(_CORE, 9, c_int, c_char_p)
        self.pop = self._function(_CORE, 11, c_int)
        # These keep the GIL. A thread that gave it up for each mark would wait milliseconds to get it back.
        self._start_text = self._function(_CORE, 5, c_uint64, c_char_p, kind=ctypes.PYFUNCTYPE)
        self._start_event = self._function(_CORE, 4, c_uint64, POINTER(_Attributes), kind=ctypes.PYFUNCTYPE)
        self._end_mark = self._function(_CORE, 7, None, c_uint64, kind=ctypes.PYFUNCTYPE)
        self._start_in = self._function(_DOMAINS, 2, c_uint64, c_void_p, POINTER(_Attributes))
        self._end_in = self._function(_DOMAINS, 3, None, c_void_p, c_uint64)
        self._register = self._function(_DOMAINS, 10, c_void_p, c_void_p, c_char_p)
        self._create_domain = self._function(_DOMAINS, 12, c_void_p, c_char_p)

    def start_mark(self, name: bytes, earlier_ns: int) -> Callable[[], object]:
        """NVTX cannot begin a range in the past, so `earlier_ns` goes into its payload for the reader."""
        if not earlier_ns:
            return functools.partial(self._end_mark, self._start_text(name))
        attributes = _Attributes(
            version=_VERSION,
            size=ctypes.sizeof(_Attributes),
            payload_type=_INT64_PAYLOAD,
            payload=earlier_ns,
            message_type=_TEXT_MESSAGE,
            message=ctypes.cast(c_char_p(name), c_void_p),
        )
        return functools.partial(self._end_mark, self._start_event(attributes))

    def start_registered(self, name: str, domain_name: str) -> tuple[int, int]:
        """Start a range of the only kind that nsys compares with its capture range."""
        domain = self._create_domain(domain_name.encode())
        attributes = _Attributes(
            version=_VERSION,
            size=ctypes.sizeof(_Attributes),
            message_type=_REGISTERED_MESSAGE,
            message=self._register(domain, name.encode()),
        )
        return domain, self._start_in(domain, attributes)

    def end_registered(self, started: tuple[int, int]) -> None:
        self._end_in(*started)

    def _get_export(self, number: int) -> int | None:
        return ctypes.addressof(self._exports[number]) if number in self._exports else None

    def _get_table(self, module: int, table: Any, size: Any) -> int:
        if module not in self._tables:
            return 0
        if table:
            table[0] = ctypes.addressof(self._tables[module])
        if size:
            size[0] = _TABLE_SIZES[module]
        return 1

    def _function(self, module: int, number: int, result: Any, *arguments: Any, kind: Any = CFUNCTYPE) -> Any:
        address = self._slots[module][number]
        if not address:
            raise RuntimeError(f"nsys does not provide function {number} of NVTX module {module}")
        return kind(result, *arguments)(address)


def _addresses(slots: Any) -> Any:
    """A table holds the address of each slot, between two null entries."""
    first, width = ctypes.addressof(slots), ctypes.sizeof(c_void_p)
    return (c_void_p * (len(slots) + 1))(None, *(first + i * width for i in range(1, len(slots))), None)
