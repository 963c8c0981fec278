"""The logger through which convopt speaks inside a host program.

Unless the program configures logging, Python prints each of its warnings on stderr.
"""

import logging

log = logging.getLogger("convopt")
