"""A fast, plugin-based zoo of few-shot image classifiers.

`__init__.pyi` lists the public names. Each loads when it is first used.
"""

import lazy_loader

__getattr__, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)
