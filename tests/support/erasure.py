"""Looks for a marker in all that a namespace stores."""


async def holding(bus, marker):
    """The subjects of the messages that have the marker, in every stream of the namespace."""
    names = (await bus.js.api("STREAM.NAMES", {"subject": f"{bus.subjects.root}.>"}))["streams"]
    return [
        each.subject.split(".", 2)[2]
        for name in names
        async for each in bus.js.read(name, ">")
        if marker.encode() in each.data or marker in each.subject
    ]


async def nowhere(bus, marker):
    return not await holding(bus, marker)
