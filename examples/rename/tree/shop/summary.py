from shop import prices, stock


def headline(shelves):
    return f"{stock.total(shelves)} things, worth {prices.total(shelves)} cents"


def figures(shelves, names):
    """The figures that a dashboard asks for by name."""
    return {name: getattr(stock, name)(shelves) for name in names}
