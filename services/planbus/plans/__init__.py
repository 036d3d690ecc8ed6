"""Plans as data: parsing, references, validation and differences. Pure."""
