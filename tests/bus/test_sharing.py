from planbus.router.core import turn
from planbus_bus.encoding.sharing import LARGE_BYTES


def test_the_core_and_the_codec_agree_on_what_a_large_value_is():
    """The core may not import the bus, so each has the figure."""
    assert turn._LARGE_BYTES == LARGE_BYTES
