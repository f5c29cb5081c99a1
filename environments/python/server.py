"""The python environment: serves one function written for Fission's Flask server."""

import sys

from meitner_env import calling, serving, warming


def fork_instances() -> None:
    """Returns in each of them."""
    from meitner_env import forking

    warming.load_flask()
    forking.serve(serving.listen(), warming.load_flask)


if __name__ == "__main__":
    warming.prepare()
    if sys.argv[1:] == ["--zygote"]:
        sys.argv.pop()
        fork_instances()
    environment = calling.Environment()
    server = serving.Server(serving.listen(), environment.handle, environment.may_overlap)
    server.serve_for(warming.claim_wait_seconds())
    if not environment.is_claimed:
        warming.warm_up()
    server.run()
