"""Secondary sort: splits each user's clicks into sessions, at gaps longer than a timeout.

podfold run examples/sessions.py -i examples/data/clicks.jsonl -o out -p minutes=30
"""

from datetime import datetime, timedelta

from podfold import task

SESSION_TIMEOUT = timedelta(minutes=float(task.params.get("minutes", 30)))


def mapper(offset, click):
    yield click["user"], datetime.fromisoformat(click["time"])


sort_values = True


def reducer(user, times):
    start = end = next(times)
    click_count = 1
    for time in times:
        if time - end > SESSION_TIMEOUT:
            yield user, {"start": start, "end": end, "clicks": click_count}
            start, click_count = time, 0
        end = time
        click_count += 1
    yield user, {"start": start, "end": end, "clicks": click_count}
