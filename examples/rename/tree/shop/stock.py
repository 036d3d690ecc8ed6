def total(shelves):
    """How many things are on the shelves."""
    return sum(shelves.values())


def scarcest(shelves):
    return min(shelves, key=shelves.get)
