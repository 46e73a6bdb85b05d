"""Everything that actors say to each other. The grammar workers and a router have modules of their own.

A sequence is one choice of one request. Its id is made by the engine and never used again.
"""

# ruff: noqa: F403
from .base import *
from .cache import *
from .control import *
from .guide import *
from .logits import *
from .request import *
from .step import *
from .transfer import *
from .worker import *
