"""The flags of `pdserve plan`, bar those of the workload and the balancer."""

from dataclasses import dataclass

from pdserve.config import flag


@dataclass(frozen=True)
class PlanOptions:
    profile: str = flag("profile.json", "file", "from `pdserve plan profile`")
    slo_ttft_ms: float | None = flag(None, "factor", "the limit on the time to the first token")
    slo_tpot_ms: float | None = flag(None, "factor", "the limit on the mean time of each further token")
    devices: int | None = flag(None, "few", "the GPUs or cores to make the most of")
    request_rate: float | None = flag(None, "factor", "requests a second to serve (default: a trace's own)")
    prefill: int | None = flag(None, "index", "with --decode, simulate just so many workers; 0 is colocated")
    decode: int | None = flag(None, "few", "the same for decode workers")
    prefill_size: int | None = flag(None, "few", "the devices of a prefill worker (default: try all in the profile)")
    decode_size: int | None = flag(None, "few", "the same for a decode or colocated worker")
    transfer_backend: str | None = flag(None, "text", "which of the profile's links (default: the slowest)")
    link_gbps: float | None = flag(None, "factor", "Gbit/s for each rank, in place of that link's")
    draft_acceptance: float | None = flag(
        None, "share", "for a profile with speculative decoding: the chance that a draft is accepted (default: 0)"
    )
    tokenizer: str | None = flag(None, "text", "for a workload of text (default: the profile's model)")
    plot: str | None = flag(None, "file", "draw the trade-off, as .png, .svg or .pdf")
    helm_values: str | None = flag(None, "file", "write the winner as values for the chart")
