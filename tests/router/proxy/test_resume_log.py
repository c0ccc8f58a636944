from router.proxy.resume_log import OWN_BYTES, ResumeLogBudget, ResumeLogBuffer


def test_large_logs_share_a_budget_and_small_ones_need_none():
    budget = ResumeLogBudget(4 * OWN_BYTES)
    first, second, small = (ResumeLogBuffer(budget) for _ in range(3))
    first.append(bytes(4 * OWN_BYTES))
    second.append(bytes(2 * OWN_BYTES))
    second.append(b":0 1\n")
    small.append(bytes(OWN_BYTES))
    assert [(log.dropped, len(log.lines)) for log in (first, second, small)] == [
        (False, 4 * OWN_BYTES),
        (True, 0),
        (False, OWN_BYTES),
    ]
    for log in (first, second, small):
        log.clear()
    assert budget.free_bytes == 4 * OWN_BYTES
