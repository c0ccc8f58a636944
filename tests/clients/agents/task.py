"""The server, the question and the tool that every client gets."""

import os

URL = os.environ["SERVER_URL"]
KEY = os.environ["SERVER_KEY"]
MODEL = "smol"
QUESTION = "What is the temperature in Paris?"
MAX_TOKENS = 60

cities = []  # that the tool was called with


def get_temperature(city: str) -> str:
    """Get the temperature in a city."""
    cities.append(city)
    return "17 degrees"
