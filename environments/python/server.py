"""The python environment: serves one function written for Fission's Flask server."""

from meitner_env import calling, serving

if __name__ == "__main__":
    calling.warm_up()
    listener = serving.listen()
    serving.Server(listener, calling.Environment().handle).run()
