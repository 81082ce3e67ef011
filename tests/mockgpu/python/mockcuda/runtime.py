"""The preloaded C library, with the types of its functions."""

import ctypes
from ctypes import c_bool, c_char_p, c_int, c_long, c_size_t, c_void_p

# These calls are short, so they keep the interpreter's lock.
_library = ctypes.PyDLL(None)


def _function(name, result, *arguments):
    function = _library[name]
    function.restype, function.argtypes = result, arguments
    return function


access = _function("mock_access", None, c_void_p, c_char_p, *[c_size_t] * 4, c_bool)
driver_calls = _function("mock_driver_calls", c_long)
is_capturing = _function("mock_is_capturing", c_bool)
is_pinned = _function("mock_is_pinned", c_bool, c_void_p)
launch = _function("mock_launch", c_int)
launches = _function("mock_launches", c_long)
lost_launches = _function("mock_lost_launches", c_long)
set_capacity = _function("mock_set_capacity", None, c_size_t)
set_dry = _function("mock_dry", None, c_int)
take_races = _function("mock_take_races", c_char_p)
waits = _function("mock_waits", c_long)
