"""The error of the modules that the balancer shares with workers. Each server turns it into a response of its own."""


class RefusedError(Exception):
    def __init__(self, status: int, message: str) -> None:
        super().__init__(message)
        self.status = status
