"""The code that runs inside an engine's own Python, where it is imported under another name.

That Python need not have us installed, so this package uses only the standard library, torch and the engine.
"""
