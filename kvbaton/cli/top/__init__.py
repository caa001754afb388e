"""`kvbaton top`: its figures (`rates`), their layout (`view`), and the socket and terminal (`watch`)."""
