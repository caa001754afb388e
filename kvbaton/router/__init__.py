"""The router. A request goes through `door.app`, `door.relay`, `answering.dispatch` and its `handover`."""
