"""The OpenAI-compatible front door. A request goes through `app`, `relay`, `dispatch` and `handover`."""
