from podfold import Sum


def mapper(position, event):
    yield event["user"], int(event["bytes"])


reducer = Sum()
