"""The app of the recorded commands. Their runs call these tools, so keep each one as it is."""

import threading

from planbus import App

app = App()


def note(text):
    with open("calls", "a") as calls:
        calls.write(f"{text}\n")


@app.tool
def pay(name: str) -> str:
    note(f"pay {name}")
    if name == "killed":
        threading.Event().wait()
    return name


@app.tool
def mail(to: str) -> str:
    note(f"mail {to}")
    return to
