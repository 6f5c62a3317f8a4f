"""Programs that several test files run."""

SLEEP = "import time; time.sleep(600)"
HOG = "x = b'x' * (300 << 20)"
WRITE = "print('before')\nopen('x', 'w').close()\nprint('after')"
PLOT = "import matplotlib.pyplot as plt\nplt.plot([1, 3, 2])\nplt.show()"
# Several times the daemon's default `output_bytes`.
FLOOD = "print('FIRST'); print('x' * 3_000_000); print('LAST')"
PNG = b"\x89PNG\r\n\x1a\n"
