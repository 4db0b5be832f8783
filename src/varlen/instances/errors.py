class ConfigurationError(ValueError):
    """Fields, instances or options that do not fit together."""


class WorkerError(RuntimeError):
    """A worker process failed. The message holds its traceback, or says how it died."""
