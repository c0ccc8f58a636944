"""The error that the guards raise."""


class RefusedError(Exception):
    """A request is refused with this HTTP status. Each server turns that into a response of its own."""

    def __init__(self, status: int, message: str) -> None:
        super().__init__(message)
        self.status = status
