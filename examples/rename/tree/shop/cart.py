from shop.prices import total

FREE_SHIPPING_FROM = 5000
SHIPPING = 490


def amount_due(order):
    cents = total(order)
    return cents if cents >= FREE_SHIPPING_FROM else cents + SHIPPING
