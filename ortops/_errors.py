"""The one exception that ortops raises on purpose."""

import importlib.util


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
