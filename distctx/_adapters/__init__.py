"""The private names of torch and other libraries that do not belong to one backend.

Each backend has an `adapter` module for its own. `versions` explains how the names are checked.
"""
