"""The ports: connections and their limits, keys, routes, and the relay of an answer."""
