import humanize


def main() -> str:
    return f"{humanize.intcomma(1234567)}\n"
