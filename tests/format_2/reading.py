"""What a stored log of format 2 reads as, in a form that JSON holds exactly."""

from pathlib import Path

from tests.format_1.reading import brief, states

FOLDER = Path(__file__).parents[2] / "fixtures" / "format-2"
EXPORTED = ["agent", "shelf"]


def facts(log):
    return {
        "states": states(log),
        "threads": {info.thread: _beside_state(log, info.thread) for info in log.threads()},
        "memory": [
            f"{item.namespace} {item.key} v{item.version} by {item.thread}: {item.value!r}"
            for namespace in log.memory.namespaces()
            for item in log.memory.search(namespace)
        ],
        "schedules": [f"{s.name} {s.runs} {s.next_run.isoformat()}" for s in log.schedules()],
        "limits": [f"{each.name} {each.concurrency}" for each in log.limits()],
    }


def _beside_state(log, thread):
    state = log.state(thread)
    found = {
        "metadata": dict(state.metadata),
        "unread": dict(state.unread),
        "runs": " ".join(f"{run.id}:{run.status}" for run in log.runs(thread)),
        "failures": [f"{task.node}[{task.send}] {task.status}" for task in state.failures],
        "files": state.workspace
        and {path: brief(data) for path, data in log.files(thread).items()},
    }
    return {name: value for name, value in found.items() if value}
