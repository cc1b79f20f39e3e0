"""For the scripts that tests start. Collecting garbage takes a good part of the time of their imports."""

import gc

gc.set_threshold(200_000)
