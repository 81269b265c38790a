"""Reading a running server's rollouts, for what it does not send: the items of some threads, and compactions."""
