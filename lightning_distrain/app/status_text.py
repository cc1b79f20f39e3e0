"""Lays a job's status out for a terminal."""

from typing import Any

from lightning_distrain.tunnel.frames import plain


def of(status: dict[str, Any]) -> str:
    step = f"step {status['step']:,}" + (f", {status['step_seconds']:.3g} s each" if status["step_seconds"] else "")
    checkpoint = status["checkpoint"]
    facts = {
        "job": f"{status['state']}, {step}",
        "loss": ", ".join(f"{name} {float(value):.4g}" for name, value in status["losses"].items()),
        "setting": status["setting"],
        "checkpoint": checkpoint and f"{checkpoint['path']} on {checkpoint['host']}, {_ago(checkpoint, status)}",
    }
    lines = [f"{name:<12}{text or 'none yet'}" for name, text in facts.items()]
    rows = [["host", "address", "devices", "samples/s", "sends", "link to the first"], *map(_row, status["hosts"])]
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    lines += ["", *("  ".join(map(str.ljust, row, widths)).rstrip() for row in rows)]
    events = [f"{_ago(event, status)}: {event['text']}" for event in status["events"]]
    return "\n".join(map(plain, lines + [""] * bool(events) + events))


def _row(host: dict[str, Any]) -> list[str]:
    speed, sent, round_trip = host["samples_per_second"], host["sent_bytes_per_second"], host["round_trip_seconds"]
    link = "" if round_trip is None else f"{1000 * round_trip:.0f} ms round trip"
    return [
        host["name"],
        host["address"] or "",
        ", ".join(f"{count} x {name}" for name, count in host["devices"].items()),
        "" if speed is None else f"{speed:,.1f}",
        "" if sent is None else f"{8e-6 * sent:,.2f} Mbit/s",
        f"through {host['relay']}" if host["relay"] else link,
    ]


def _ago(event: dict[str, Any], status: dict[str, Any]) -> str:
    seconds = max(0, round(status["time"] - event["time"]))
    return f"{seconds} s ago" if seconds < 120 else f"{seconds // 60} min ago"
