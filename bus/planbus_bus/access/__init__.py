"""Who a connection is, what each role may do, and the server configuration that holds it to that."""
