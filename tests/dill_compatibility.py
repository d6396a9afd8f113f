"""A workaround that lets Cobaya record an input with a lambda or local function on Python 3.15.

Cobaya pickles such an input with dill, whose release 0.4.1 reads `co_lnotab` from each code
object. Python 3.15 has removed that attribute.
"""

import marshal
import sys
from types import CodeType

import dill


def register_code_pickler():
    if sys.version_info >= (3, 15):
        dill.register(CodeType)(pickle_code_object)


def pickle_code_object(pickler, code):
    pickler.save_reduce(marshal.loads, (marshal.dumps(code),), obj=code)
