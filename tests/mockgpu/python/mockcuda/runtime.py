"""The preloaded C library, with the types of its functions."""

import ctypes
from ctypes import c_char_p, c_long, c_size_t

_library = ctypes.CDLL(None)


def _function(name, result, *arguments):
    function = _library[name]
    function.restype, function.argtypes = result, arguments
    return function


count_launch = _function("mock_count_launch", None)
driver_calls = _function("mock_driver_calls", c_long)
launches = _function("mock_launches", c_long)
lost_launches = _function("mock_lost_launches", c_long)
set_capacity = _function("mock_set_capacity", None, c_size_t)
take_races = _function("mock_take_races", c_char_p)
waits = _function("mock_waits", c_long)
