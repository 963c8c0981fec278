"""The ways to compute a convolution.

catalogue.py lists them. It is not imported here, so that a bundle loads only those that it uses.
"""

from convopt.algorithms.algorithm import Algorithm, Kind
from convopt.algorithms.convolution import Convolution, IntegerProperties

__all__ = ["Algorithm", "Convolution", "IntegerProperties", "Kind"]
