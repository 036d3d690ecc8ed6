tools:
  pack: {}
