"""The one exception that ortops raises on purpose."""

import importlib.util
import numbers


class OrtopsError(Exception):
    """A problem that the user can fix, described in one line that names the cause."""


def one_line(error: BaseException, limit: int = 400) -> str:
    """Another library's exception, shortened to fit in a message of ours."""
    text = " ".join(str(error).split()) or type(error).__name__
    return text if len(text) <= limit else f"{text[:limit]}..."


def require_packages(extra: str, *names: str) -> None:
    if missing := [name for name in names if importlib.util.find_spec(name) is None]:
        raise OrtopsError(
            f"this needs {', '.join(missing)}: install ortops with its {extra} extra "
            f"(pip install '.[{extra}]' in its source folder)"
        )


def require_whole(least: int, **values: object) -> None:
    """Raise unless each value, but for those that are None, is a whole number of that size."""
    for name, value in values.items():
        if value is not None and not (isinstance(value, numbers.Integral) and int(value) >= least):
            raise OrtopsError(f"{name} must be at least {least} and a whole number, not {value!r}")
