"""What the store uses of `zstandard`, on the system's libzstd, for a node that lacks it."""

import ctypes
from ctypes import c_char_p, c_int, c_size_t, c_void_p

_LEVEL, _CHECKSUM = 100, 201  # of ZSTD_cParameter
_NOT_A_FRAME = -2
_library = ctypes.CDLL("libzstd.so.1")


class ZstdError(Exception):
    pass


def _function(name, result, *arguments):
    return ctypes.CFUNCTYPE(result, *arguments)((f"ZSTD_{name}", _library))


_is_error = _function("isError", ctypes.c_uint, c_size_t)
_new_context = _function("createCCtx", c_void_p)
_free_context = _function("freeCCtx", c_size_t, c_void_p)
_set = _function("CCtx_setParameter", c_size_t, c_void_p, c_int, c_int)
_bound = _function("compressBound", c_size_t, c_size_t)
_compress = _function("compress2", c_size_t, c_void_p, c_char_p, c_size_t, c_char_p, c_size_t)
_decompress = _function("decompress", c_size_t, c_char_p, c_size_t, c_char_p, c_size_t)
_content_size = _function("getFrameContentSize", ctypes.c_longlong, c_char_p, c_size_t)


def _checked(size):
    if _is_error(size):
        raise ZstdError(f"libzstd error {ctypes.c_ssize_t(size).value}")
    return size


def frame_content_size(frame):
    if (size := _content_size(bytes(frame), len(frame))) == _NOT_A_FRAME:
        raise ZstdError("not a frame")
    return size


class ZstdCompressor:
    def __init__(self, level, write_checksum):
        self._settings = {_LEVEL: level, _CHECKSUM: write_checksum}

    def compress(self, data):
        room, context = ctypes.create_string_buffer(_bound(len(data))), _new_context()
        try:
            for setting in self._settings.items():
                _checked(_set(context, *setting))
            return room[: _checked(_compress(context, room, len(room), bytes(data), len(data)))]
        finally:
            _free_context(context)


class ZstdDecompressor:
    def decompress(self, frame, allow_extra_data):
        room = ctypes.create_string_buffer(frame_content_size(frame))
        return room[: _checked(_decompress(room, len(room), bytes(frame), len(frame)))]
