"""The HTTP headers between the balancer and a worker. Names are in lower case."""

import re
from typing import Annotated

import msgspec

from router.protocol.health import Count, Seconds

# From the balancer, on a leg. The first three are flags: they have the value "1", or are absent.

OUR_BALANCER_HEADER = "x-pdserve-whole"
"""The caller is our balancer. It relays the decode worker's answer as it is, so that must include the prompt's
logprobs."""

RESUME_LOG_HEADER = "x-pdserve-token-ids"
"""The balancer keeps the resume log and acts on control events, so the worker may send both."""

ALONE_HEADER = "x-pdserve-alone"
"""There is no other leg: this worker prefills and decodes, whatever its role."""

LEG_HEADER = "x-pdserve-leg"
"""The role that the worker is to play, "prefill" or "decode". One that has never switched roles refuses the other."""

SEED_HEADER = "x-pdserve-seed"
"""The sampling seed for a body that has none: a 63-bit number, which is the same in every attempt."""

LOCAL_PREFILL_HEADER = "x-pdserve-local-below"
"""On a decode leg: the worker prefills by itself if its prefix cache lacks fewer than this many tokens."""

RESUME_BYTES_HEADER = "x-pdserve-notes"
"""The body starts with this many bytes of resume log, and the JSON follows them."""

SENT_EVENTS_HEADER = "x-pdserve-sent-events"
"""With a resume log: the number of events that the client has had, from which an API that numbers them goes on."""

REQUEST_ID_HEADER = "x-request-id"
"""The request's id in logs and traces. A client's own is kept if it matches `VALID_REQUEST_ID`."""

VALID_REQUEST_ID = re.compile(r"[\w.:/+=-]{1,128}", re.ASCII)

# In either direction, on the routes that act on the cluster.

CLUSTER_KEY_HEADER = "x-pdserve-key"
"""Tokens that prove the cluster key, separated by commas."""

# In a response.

STAGES_HEADER = "x-pdserve-stages"
"""From the worker that answers: `StageTimes` as JSON."""

SERVER_KIND_HEADER = "x-pdserve-server"
"""At /health, from our servers that are not workers, so that a URL which was mixed up is noticed."""

LOAD_BALANCER = "load balancer"
BOOTSTRAP_SERVER = "bootstrap server"


class StageTimes(msgspec.Struct, frozen=True):
    """The times and sizes of a request up to the start of its answer. A worker may send further fields."""

    first_token: Seconds  # from the request's arrival at that worker
    prefill: Seconds
    transfer: Seconds  # from the end of the prefill until the KV cache had arrived
    transfer_bytes: Count
    transfer_backend: str | None
    prompt_tokens: Count
    cached_tokens: Count
    tokens: Count  # generated so far, by all the choices together
    choices: Annotated[int, msgspec.Meta(ge=1)]


_decode_stage_times = msgspec.json.Decoder(StageTimes).decode


def parse_stage_times(value: bytes) -> StageTimes | None:
    """Reads the value of `STAGES_HEADER`. Returns None if it is empty or malformed."""
    try:
        return _decode_stage_times(value)
    except (ValueError, msgspec.DecodeError):
        return None
