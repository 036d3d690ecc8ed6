"""JetStream's requests, by the subject that follows `$JS.API.`."""

import base64

from simulator.model.consumers import Consumer
from simulator.model.streams import Refusal, Stream, Unmodelled, matcher


def answer(server, path, body):
    words = path.split(".")
    if path == "STREAM.NAMES":
        wanted = matcher(body.get("subject", ">"))
        names = [name for name, each in server.streams.items() if any(map(wanted, each.config["subjects"]))]
        return {"streams": names or None}
    if path == "INFO":
        return {"storage": sum(each.size for each in server.streams.values()), "limits": {"max_storage": -1}}
    if path == "STREAM.LIST":
        return {"streams": [_info(server, stream, {}) for stream in server.streams.values()]}
    if words[:2] == ["STREAM", "CREATE"]:
        return _create(server, words[2], body)
    size = 3 if words[1:2] == ["MSG"] else 2
    if not (handler := _ON_A_STREAM.get(".".join(words[:size]))):
        raise Unmodelled(f"$JS.API.{path}")
    if not (stream := server.streams.get(words[size])):
        raise Refusal(10059, "stream not found")
    if stream.leaderless:
        raise Refusal(10008, "JetStream system temporarily unavailable")
    reply = handler(server, stream, body, *words[size + 1 :])
    return reply | {"cluster": {"name": "model", "leader": "node"}} if server.clustered else reply


def _create(server, name, config):
    if name not in server.streams:
        if any(each.takes(subject) for each in server.streams.values() for subject in config["subjects"]):
            raise Refusal(10065, "subjects overlap with an existing stream")
        server.add_stream(Stream(config, config.get("duplicate_window", 0) / 1e9 or server.window))
    elif server.streams[name].config != config:
        raise Refusal(10058, "stream name already in use with a different configuration")
    return _info(server, server.streams[name], {})


def _update(server, stream, config):
    stream.config = config
    return _info(server, stream, {})


def _info(server, stream, body):
    state = {
        "messages": len(stream.messages),
        "bytes": stream.size,
        "first_seq": next(iter(stream.messages), stream.last_seq and stream.last_seq + 1),
        "last_seq": stream.last_seq,
    }
    if wanted := body.get("subjects_filter"):
        state["subjects"] = {s: len(seqs) for s, seqs in stream.by_subject.items() if matcher(wanted)(s)}
    return {
        "config": {"num_replicas": 1, "max_bytes": -1, **stream.config},
        "created": "at the start",
        "state": state,
    }


def _remove(stream, seq):
    for consumer in stream.consumers.values():
        consumer.forget(seq)
    return stream.remove(seq)


def _purge(server, stream, body):
    seqs = [seq for seq in stream.matching(body.get("filter", ">")) if seq < body.get("seq", seq + 1)]
    gone = [_remove(stream, seq) for seq in seqs[: max(len(seqs) - body.get("keep", 0), 0)]]
    return {"success": True, "purged": len(gone)}


def _get(server, stream, body):
    if subject := body.get("last_by_subj"):
        seqs = stream.matching(subject)[-1:]
    elif subject := body.get("next_by_subj"):
        seqs = [seq for seq in stream.matching(subject) if seq >= body.get("seq", 0)]
    else:
        seqs = [body["seq"]]
    if not (seqs and (message := stream.messages.get(seqs[0]))):
        raise Refusal(10037, "no message found")
    data = base64.b64encode(message.data).decode()
    lines = ["NATS/1.0", *(f"{name}: {value}" for name, value in message.headers.items()), "", ""]
    headers = base64.b64encode("\r\n".join(lines).encode()).decode()
    return {"message": {"subject": message.subject, "seq": message.seq, "data": data, "hdrs": headers}}


def _delete(server, stream, body):
    if not _remove(stream, body["seq"]):
        raise Refusal(10057, "no message found")
    return {"success": True}


def _create_consumer(server, stream, body, name, *_):
    if not (known := stream.consumers.get(name)):
        known = stream.consumers[name] = Consumer(server, stream, body["config"])
    elif known.config != body["config"] and body.get("action") == "create":
        raise Refusal(10148, "consumer already exists")
    # Only CONSUMER.PAUSE changes that of a consumer that exists.
    known.config = body["config"] | {key: known.config[key] for key in known.config.keys() & {"pause_until"}}
    known.serve()
    return known.info()


def _consumer(server, stream, body, name):
    if name not in stream.consumers:
        raise Refusal(10014, "consumer not found")
    return stream.consumers[name].info()


def _delete_consumer(server, stream, body, name):
    if name not in stream.consumers:
        raise Refusal(10014, "consumer not found")
    consumer = stream.consumers.pop(name)
    consumer.pending.clear()
    consumer.drop_pulls("409")
    return {"success": True}


def _pause_consumer(server, stream, body, name):
    """Every deadline counts as one that never comes. As on nats-server, a resume wakes no waiting pull."""
    if (consumer := stream.consumers.get(name)) is None:
        raise Refusal(10014, "consumer not found")
    consumer.config = {key: value for key, value in consumer.config.items() if key != "pause_until"} | body
    return {"paused": bool(body)}


def _consumers(server, stream, body):
    return {"consumers": [each.info() for each in stream.consumers.values()][body.get("offset", 0) :]}


def _consumer_names(server, stream, body):
    return {"consumers": list(stream.consumers)[body.get("offset", 0) :], "total": len(stream.consumers)}


_ON_A_STREAM = {
    "STREAM.UPDATE": _update,
    "STREAM.INFO": _info,
    "STREAM.PURGE": _purge,
    "STREAM.MSG.GET": _get,
    "STREAM.MSG.DELETE": _delete,
    "CONSUMER.CREATE": _create_consumer,
    "CONSUMER.DELETE": _delete_consumer,
    "CONSUMER.INFO": _consumer,
    "CONSUMER.LIST": _consumers,
    "CONSUMER.PAUSE": _pause_consumer,
    "CONSUMER.NAMES": _consumer_names,
}


def direct(stream, query, known):
    """The replies to a direct read, from a replica that has the stream up to the sequence `known`."""
    up_to = min(query.get("up_to_seq") or known, known)
    if "multi_last" in query:
        seqs = sorted({seq for each in query["multi_last"] for seq in stream.matching(each) if seq <= up_to})
        seqs = sorted({stream.messages[seq].subject: seq for seq in seqs}.values())
    elif "batch" in query:
        seqs = [seq for seq in stream.matching(query["next_by_subj"]) if seq <= known]
    else:
        raise Unmodelled(f"the direct read {query}")
    if not (seqs := [seq for seq in seqs if seq >= query.get("seq", 0)]):
        return [(b"", {"Status": "404"})]
    found = [stream.messages[seq] for seq in seqs[: query.get("batch")]]
    end = {"Status": "204", "Nats-Num-Pending": str(len(seqs) - len(found)), "Nats-UpTo-Sequence": str(up_to)}
    return [
        *((m.data, {**m.headers, "Nats-Subject": m.subject, "Nats-Sequence": str(m.seq)}) for m in found),
        (b"", end),
    ]
