"""Faults lie in wait for the moments that matter, such as between an append and its acknowledgement."""

from simulator.themes import ANY

STORM_SECONDS = 25
_MOST = 16
_AREAS = {"log": "append", "call": "dispatch", "timer": "timer", "world": "world"}
_KINDS = {"result": "result", "intent": "intent", "router": "tell", "once": "once", "watch": "watch"}
_KINDS |= {"thread": "entry", "message": "message", "trigger": "position", "usage": "ledger"}
_KINDS |= {"release": "release"}


def moment_of(role, subject, data):
    words = subject.split(".")
    if words[0] == "$JS":
        if words[1] == "ACK":
            return None if data else "ack"
        return "pull" if "NEXT" in words else "purge" if "PURGE" in words else "read"
    if words[0] != "planbus":
        # A holder's word that it still has a call.
        return "vouch" if role == "executor" and data == b"1" else None
    if words[2:4] == ["inbox", "submit"] and "@" in words[-1]:
        return "minute" if ":minute@" in words[-1] else "firing"
    if words[2] == "inbox":
        return "tick" if b'"kind":"tick"' in data else _KINDS.get(words[3], "submit")
    if words[2] == "claim":
        return _KINDS.get(words[3]) or ("withdraw" if role == "router" else "claim")
    if words[2] in ("offer", "taken") and data.startswith(b"{") and b'"payload"' not in data:
        return "probe"
    if words[2] == "log" and b'"unwatched"' in data:
        return "unwatch"
    if words[2] == "log" and b'"stored_at":1' not in data:
        # The record of what direct calls brought.
        return "follow-up"
    return words[2] if words[2] in ("offer", "taken") else _AREAS.get(words[2])


class Faults:
    def __init__(self, kernel, chance, theme, server, fleet, note):
        self.kernel, self.chance, self.theme = kernel, chance, theme
        self.server, self.fleet, self.note = server, fleet, note
        self.dealt = []
        self._left = 0
        self._until = self.struck_at = 0.0
        self._unanswered = set()
        #: By connection, until when its acknowledgements and renewals are lost.
        self._muted = {}
        server.waylay, server.waylay_reply = self._waylay, self._waylay_reply

    def begin(self, seconds=STORM_SECONDS):
        self._until, self._left = self.kernel.now + seconds, _MOST
        for _ in range(self.chance.choice((0, 1, 2))):
            self.kernel.after(self.chance.uniform(0, 12), self._out_of_the_blue)

    def calm(self):
        self._until = 0.0

    @property
    def felt(self):
        """Whether a message may still be held up, or a request may be waiting to be sent again."""
        return self.kernel.now < self.struck_at + 6

    def _strikes(self, moment):
        odds = self.theme.odds.get(moment)
        return odds and self.kernel.now < self._until and self._left > 0 and self.chance.random() < odds

    def _seconds(self):
        return self.chance.choice(self.theme.pauses)

    def _out_of_the_blue(self):
        process = self.chance.choice(list(self.fleet.processes.values()))
        if self.kernel.now < self._until:
            self._hit(process, self.chance.choice((*ANY, "drain")), "no moment in particular")

    def on_start(self, start):
        if self._strikes("tool"):
            fault, wait = (
                self.theme.fault_at("tool", self.chance),
                self.chance.uniform(0, start.args["seconds"]),
            )
            self.kernel.after(wait, self._hit, start.process, fault, f"work on {start.work}")

    def _hit(self, process, fault, moment):
        links = [link for link in process.links if link.open]
        if links and (fault := self._fitting(process, fault)) not in ("lose", "lose the reply", "delay"):
            self._deal(links[0], fault, moment, None)

    def _fitting(self, process, fault):
        if process.role == "person" and fault.split()[0] in ("kill", "drain"):
            return "cut after"
        return "restart" if fault == "election" and not self.server.clustered else fault

    def _waylay(self, link, packet):
        subject, data, reply, _ = packet
        if subject.startswith("$JS.ACK") and self.kernel.now < self._muted.get(link, 0):
            return True
        if not self._strikes(moment := moment_of(link.process.role, subject, data)):
            return False
        fault = self._fitting(link.process, self.theme.fault_at(moment, self.chance))
        if fault == "lose the reply" and (moment == "pull" or not reply):
            fault = "lose"
        if fault in ("kill after", "cut after", "freeze", "drain", "lose the reply", "mute") or (
            fault in ("election", "restart") and self.chance.random() < 0.7
        ):
            self.server.receive(*packet)
        self._deal(link, fault, f"{moment} {subject[:90]}", packet)
        return True

    def _record(self, process, fault, seconds, moment):
        self.dealt.append(fault)
        self._left -= 1
        lasting = f" for {seconds} s" if fault in ("freeze", "stall", "delay", "mute") else ""
        self.struck_at = max(self.struck_at, self.kernel.now + (seconds if lasting else 0))
        self.note(process.name, f"FAULT {fault}{lasting}, at {moment.replace('planbus.sim.', '')}")

    def _deal(self, link, fault, moment, packet):
        process, seconds, server = link.process, self._seconds(), self.server
        self._record(process, fault, seconds, moment)
        match fault.split()[0]:
            case "kill":
                self.fleet.kill(process)
            case "drain":
                self.fleet.drain(process)
            case "cut":
                link.cut()
            case "freeze" if not process.frozen:
                process.freeze()
                self.kernel.after(seconds, process.thaw)
            case "stall":
                link.up.held_until = link.down.held_until = self.kernel.now + seconds
                if packet:
                    link.up.packets.appendleft(lambda: server.receive(*packet))
            case "mute":
                self._muted[link] = self.kernel.now + seconds
            case "delay":
                self.kernel.after(seconds, lambda: server.up and server.receive(*packet))
            case "lose" if fault == "lose the reply":
                self._unanswered.add(packet[2])
            case "election":
                stream = packet and server.home_of(packet[0])
                stream = stream or self.chance.choice(list(server.streams.values()))
                server.elect(stream, self.chance.uniform(4, 6))
            case "restart":
                server.restart(min(seconds, 4.5))

    def _waylay_reply(self, link, packet):
        _, subject, _, reply, _ = packet
        if subject in self._unanswered:
            return True
        moment = (
            "broadcast"
            if not reply.startswith("$JS.ACK")
            else "intake"
            if ".submit." in subject
            else "delivery"
        )
        if not subject.startswith("planbus.") or ".presence." in subject or not self._strikes(moment):
            return False
        fault, seconds = self.chance.choice(("lose", "delay")), self._seconds()
        self._record(link.process, fault, seconds, f"{moment} of {subject}")
        if fault == "delay":
            self.kernel.after(seconds, link.hand_over, packet)
        return True
