import gevent

from tokenspool.web.http.services.combining import combined


def test_callers_share_a_call_and_what_it_leaves_is_asked_again():
    calls = []

    def double_three(numbers):
        calls.append(numbers)
        return [2 * each for each in numbers[:3]]

    double = combined(double_three)
    callers = [gevent.spawn(double, number) for number in range(5)]
    assert [each.get(timeout=30) for each in callers] == [0, 2, 4, 6, 8]
    assert double(7) == 14
    assert calls == [[0, 1, 2, 3, 4], [3, 4], [7]]


def test_an_error_reaches_only_the_callers_that_have_no_answer_yet():
    invert = combined(lambda numbers: [1 / numbers[0]])

    def ask(number):
        try:
            return invert(number)
        except ZeroDivisionError:
            return "error"

    callers = [gevent.spawn(ask, number) for number in (2, 0, 4)]
    assert [each.get(timeout=30) for each in callers] == [0.5, "error", "error"]
