"""File owners and access control lists (ACLs) on Windows, which `os.stat` does not report."""

import ctypes
import msvcrt
import os
import stat
import sys
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from ctypes import byref, c_void_p
from ctypes.wintypes import BOOL, BYTE, DWORD, HANDLE, LPWSTR, WORD
from functools import cache
from pathlib import Path

assert sys.platform == "win32"  # for type checkers

_kernel32 = ctypes.WinDLL("kernel32", use_last_error=True)
_advapi32 = ctypes.WinDLL("advapi32", use_last_error=True)
_kernel32.CreateFileW.restype = _kernel32.GetCurrentProcess.restype = HANDLE

_GENERIC_READ, _GENERIC_WRITE, _READ_CONTROL = 0x80000000, 0x40000000, 0x20000
# FILE_WRITE_DATA, FILE_APPEND_DATA, WRITE_DAC, WRITE_OWNER, GENERIC_ALL and GENERIC_WRITE.
_WRITE_RIGHTS = 0x2 | 0x4 | 0x40000 | 0x80000 | 0x10000000 | _GENERIC_WRITE
_FILE_SHARE_ALL, _FILE_FLAG_OPEN_REPARSE_POINT = 7, 0x200000
_CREATE_NEW, _OPEN_EXISTING = 1, 3
_INVALID_HANDLE_VALUE = HANDLE(-1).value
_TOKEN_QUERY, _TOKEN_USER = 8, 1
_SE_FILE_OBJECT, _OWNER_AND_DACL_INFORMATION, _SDDL_REVISION = 1, 1 | 4, 1
_ACCESS_ALLOWED_ACE_TYPE, _ACCESS_DENIED_ACE_TYPE = 0, 1
_SYSTEM_SID, _ADMINISTRATORS_SID, _EVERYONE_SID = "S-1-5-18", "S-1-5-32-544", "S-1-1-0"


class _SecurityAttributes(ctypes.Structure):
    _fields_ = (("size", DWORD), ("descriptor", c_void_p), ("is_inheritable", BOOL))


class _AclHeader(ctypes.Structure):
    _fields_ = (("revision", WORD), ("size", WORD), ("entry_count", WORD))


class _AclEntry(ctypes.Structure):
    _fields_ = (("type", BYTE), ("flags", BYTE), ("size", WORD), ("mask", DWORD), ("sid", DWORD))


def _check_result(is_successful: int) -> None:
    if not is_successful:
        raise ctypes.WinError(ctypes.get_last_error())


def _format_sid(address: int | None) -> str:
    text = LPWSTR()
    _check_result(_advapi32.ConvertSidToStringSidW(c_void_p(address), byref(text)))
    sid = str(text.value)
    _kernel32.LocalFree(text)
    return sid


@cache
def _get_user_sid() -> str:
    process, token = HANDLE(_kernel32.GetCurrentProcess()), HANDLE()
    _check_result(_advapi32.OpenProcessToken(process, _TOKEN_QUERY, byref(token)))
    user, size = (c_void_p * 32)(), DWORD()  # a TOKEN_USER, followed by the SID that it points to
    try:
        _check_result(
            _advapi32.GetTokenInformation(
                token, _TOKEN_USER, user, ctypes.sizeof(user), byref(size)
            )
        )
    finally:
        _kernel32.CloseHandle(token)
    return _format_sid(user[0])


def _open_file(path: Path | str, access: int, disposition: int, security: object = None) -> int:
    """Return a descriptor. It follows no link, and lets other processes delete the file."""
    flags = _FILE_FLAG_OPEN_REPARSE_POINT
    handle = _kernel32.CreateFileW(
        str(path), DWORD(access), _FILE_SHARE_ALL, security, disposition, flags, None
    )
    _check_result(handle != _INVALID_HANDLE_VALUE)
    return msvcrt.open_osfhandle(handle, os.O_NOINHERIT)


@contextmanager
def _read_security(descriptor: int) -> Iterator[tuple[str, c_void_p]]:
    """Yield the SID of the file's owner, and the address of its ACL."""
    handle = msvcrt.get_osfhandle(descriptor)
    owner, acl, memory = c_void_p(), c_void_p(), c_void_p()
    outputs = byref(owner), None, byref(acl), None, byref(memory)
    if error_code := _advapi32.GetSecurityInfo(
        HANDLE(handle), _SE_FILE_OBJECT, _OWNER_AND_DACL_INFORMATION, *outputs
    ):
        raise ctypes.WinError(error_code)
    try:
        yield _format_sid(owner.value), acl
    finally:
        _kernel32.LocalFree(memory)


def _list_writers(acl: c_void_p) -> Iterator[str]:
    """Yield each SID that `acl` may allow to change the file's content."""
    if not acl.value:  # a null ACL grants all access
        yield _EVERYONE_SID
        return
    for index in range(_AclHeader.from_address(acl.value).entry_count):
        pointer = ctypes.POINTER(_AclEntry)()
        _check_result(_advapi32.GetAce(acl, index, byref(pointer)))
        entry = pointer.contents
        if entry.type != _ACCESS_DENIED_ACE_TYPE and entry.mask & _WRITE_RIGHTS:
            # Other types of entry keep their SID at other offsets.
            is_plain = entry.type == _ACCESS_ALLOWED_ACE_TYPE
            sid_address = ctypes.addressof(entry) + _AclEntry.sid.offset
            yield _format_sid(sid_address) if is_plain else _EVERYONE_SID


def is_owned_by_user(path: str) -> bool:
    descriptor = _open_file(path, _READ_CONTROL, _OPEN_EXISTING)
    try:
        with _read_security(descriptor) as (owner, _):
            return owner == _get_user_sid()
    finally:
        os.close(descriptor)


def open_trusted_file(path: Path) -> int:
    """Return a descriptor for reading `path`. Raise `OSError` if another user could write it."""
    with ExitStack() as cleanup_on_error:
        descriptor = _open_file(path, _GENERIC_READ, _OPEN_EXISTING)
        cleanup_on_error.callback(os.close, descriptor)
        with _read_security(descriptor) as (owner, acl):
            other_writers = {*_list_writers(acl)} - {owner, _SYSTEM_SID, _ADMINISTRATORS_SID}
        is_regular = stat.S_ISREG(os.fstat(descriptor).st_mode)
        if owner != _get_user_sid() or other_writers or not is_regular:
            raise PermissionError(f"{path} is not a regular file that only this user can write")
        cleanup_on_error.pop_all()
        return descriptor


def create_private_file(path: Path) -> int:
    """Return a descriptor for writing the new file `path`, which inherits no ACL entry."""
    trustees = _get_user_sid(), _SYSTEM_SID, _ADMINISTRATORS_SID
    # Without "O:", an elevated process's files would belong to the Administrators group.
    sddl = f"O:{_get_user_sid()}D:P" + "".join(f"(A;;FA;;;{sid})" for sid in trustees)
    memory = c_void_p()
    _check_result(
        _advapi32.ConvertStringSecurityDescriptorToSecurityDescriptorW(
            sddl, _SDDL_REVISION, byref(memory), None
        )
    )
    try:
        security = _SecurityAttributes(ctypes.sizeof(_SecurityAttributes), memory, False)
        return _open_file(path, _GENERIC_WRITE, _CREATE_NEW, byref(security))
    finally:
        _kernel32.LocalFree(memory)
