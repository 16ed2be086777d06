"""What a policy says and what it decides. Pure: no sockets, files or clocks."""
