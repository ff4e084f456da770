"""The errors that a user can act on."""


class UserError(ValueError):
    """A problem with the input or the settings. Its message is one line that names the cause."""


class UnreadableImage(UserError):
    """An input that cannot be inspected."""


class TrainingFailed(UserError):
    """A loss that is not finite, or a model that has collapsed."""
