"""Operations on a whole namespace. They take a `Bus`, and nothing else in this package imports them."""
