class InputError(ValueError):
    """Says that something which the user gave us is unusable. The message names the place and the cause."""


class SetupError(RuntimeError):
    """Says that this machine cannot do the job as it is set up."""


class BuildFailed(RuntimeError):
    """Says that aiter could not build a module."""
