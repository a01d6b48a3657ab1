"""Refusals. Each message names the cause and, where there is one, the remedy."""


class DojocError(Exception):
    """Base of every refusal by the compiler or the runtime."""


class ModelError(DojocError):
    """The model is unreadable, malformed, or uses something that is not supported."""


class TargetError(DojocError):
    """The machine description is unknown or invalid."""


class OptionError(DojocError):
    """A compile option is invalid."""


class DoesNotFitError(DojocError):
    """The model needs more memory than the machine has."""


class InputError(DojocError):
    """The arrays given to a program are not the ones that it takes."""


class ProgramError(DojocError):
    """The program is damaged, or breaks the machine's rules when it runs."""


class TraceError(DojocError):
    """A network trace cannot be read or replayed."""
