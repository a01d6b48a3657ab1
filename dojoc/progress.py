"""Where long work says what it is doing. The command line shows it; from Python it is an ordinary logger."""

import logging

progress = logging.getLogger("dojoc.progress")
