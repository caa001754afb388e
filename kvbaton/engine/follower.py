"""vLLM on a node that serves no API: `vllm serve --headless`, a command that the CPU build lacks."""

from vllm.entrypoints.cli.serve import run_headless

from kvbaton.engine.versions import server_arguments


def main() -> None:
    args = server_arguments()
    args.api_server_count = 0
    run_headless(args)


if __name__ == "__main__":
    main()
