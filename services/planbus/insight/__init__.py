"""What a run's log says of where its time went and whose fault it was. Records in, plain data out."""
