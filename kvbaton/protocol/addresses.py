"""A host and a port as text, in which an IPv6 address needs brackets."""


def with_port(host: str, port: int | str) -> str:
    return f"[{host}]:{port}" if ":" in host else f"{host}:{port}"


def http_url(host: str, port: int) -> str:
    return f"http://{with_port(host, port)}"
