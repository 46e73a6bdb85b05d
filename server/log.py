"""The one logger of the front process."""

import logging

log = logging.getLogger("actors_engine")
