"""What the metrics of the balancer and of workers share, so that one dashboard can set them side by side."""

from router.protocol.errors import DEADLINE_EXCEEDED, INCOMPATIBLE, OVERLOADED, TRANSFER_FAILED, UNAVAILABLE

LATENCY_BUCKETS = (0.001, 0.0025, 0.005, 0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1, 2.5, 5, 10, 25, 50, 100, 250, 1000)

CAUSE_BY_STATUS = {
    INCOMPATIBLE: "incompatible",
    OVERLOADED: "overloaded",
    500: "internal",
    TRANSFER_FAILED: "transfer",
    UNAVAILABLE: "unavailable",
    DEADLINE_EXCEEDED: "deadline",
}
FAILURE_CAUSES = ("invalid", *CAUSE_BY_STATUS.values())


def failure_cause(status: int) -> str:
    """The `cause` label for an error with this HTTP status."""
    return CAUSE_BY_STATUS.get(status, "invalid" if status < 500 else "internal")
