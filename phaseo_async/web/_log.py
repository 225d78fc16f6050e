"""What the wire leaves out goes to structlog, once the application has configured it."""

import structlog


def failure(message: str, error: BaseException) -> None:
    # No traceback: a renderer may print its local variables, keys and context included.
    if structlog.is_configured():
        structlog.get_logger("phaseo_async").error(
            message,
            error=repr(error),
            code=getattr(error, "code", None),
            run_id=getattr(error, "run_id", None),
        )
