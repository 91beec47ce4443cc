"""Support for other libraries: one file each, named after the library's top-level package.

`_plugins.activate` imports a file when its library matters, and the import registers what the file offers.
"""
