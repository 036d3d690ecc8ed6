"""Operations on a whole namespace."""
