"""A log's states, in a form that JSON holds exactly."""

from hashlib import sha256


def states(log):
    """Each thread at each step, and at its end."""
    threads = sorted(info.thread for info in log.threads())
    return {
        f"{thread} at {'the end' if at is None else at}": _facts(log.state(thread, at=at))
        for thread in threads
        for at in [*sorted({step.step for step in log.history(thread)}), None]
    }


def _facts(state):
    return {
        "status": state.status.value,
        "checkpoint": state.checkpoint_id,
        "next": " ".join(state.next_nodes),
        "questions": ascii([(each.id, each.kind, each.value) for each in state.interrupts]),
        "tokens": state.usage.total_tokens,
        "values": {n: f"v{state.versions[n]} {_brief(v)}" for n, v in state.values.items()},
    }


def _brief(value):
    text = ascii(value).replace("WindowsPath(", "Path(").replace("PosixPath(", "Path(")
    return text if len(text) < 80 else f"{text[:40]}... {sha256(text.encode()).hexdigest()[:16]}"
