"""What the router knows of its workers, whether they have room, and every call to them."""
