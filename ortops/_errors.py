"""The one exception that ortops raises on purpose."""


class OrtopsError(Exception):
    """A problem that the user can fix, described in one line that names the cause."""
