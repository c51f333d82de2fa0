"""The table of a verify command."""


def verify(command, **more):
    return {"verify": {"command": command, **more}}
