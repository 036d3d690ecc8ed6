CENTS = {"tea": 450, "pot": 3200, "cup": 800}


def total(order):
    """What an order costs, in cents."""
    return sum(CENTS[item] * count for item, count in order.items())
