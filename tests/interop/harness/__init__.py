"""What the tests stand on: servers, clients and the messages between them."""
