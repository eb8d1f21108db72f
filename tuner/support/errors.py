class InputError(ValueError):
    """Something the user gave us is unusable. The message names the place and the cause."""


class SetupError(RuntimeError):
    """This machine cannot do the job as it is set up."""


class BuildFailed(RuntimeError):
    """aiter could not build a module."""
