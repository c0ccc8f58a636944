from router.proxy.response_budget import SHARED_BYTES, ResponseBudget


def test_large_answers_wait_their_turn_once_the_budget_is_spent():
    budget, resumed = ResponseBudget(), []

    def take(request, nbytes):
        return budget.take(request, nbytes, lambda: resumed.append(request))

    assert [take("first", 1), take("second", SHARED_BYTES + 1), take("third", 1), take("first", 1)] == [1, 0, 0, 1]
    budget.release("first")
    assert resumed == ["second", "third"]
    assert take("fourth", SHARED_BYTES - 1), "the oldest is not counted"
