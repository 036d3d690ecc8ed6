tools:
  ship: {}
