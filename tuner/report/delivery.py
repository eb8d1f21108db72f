"""The one line that `run` prints."""

from tuner.deploy.delivery import Delivery
from tuner.report.text import counted

_MOST_CAUSES = 3


def delivery_line(delivery: Delivery) -> str:
    files = f" and {counted(delivery.triton_files, 'Triton file')}" if delivery.triton_files else ""
    words = f"{counted(delivery.rows, 'row')}{files} {'applies' if delivery.rows == 1 and not files else 'apply'}"
    if delivery.gpu:
        words += f" on {delivery.gpu}"
    elif delivery.is_for_amd:
        words += " if this is their GPU, which rocminfo does not say"
    causes = [f"{count:,} ({' '.join(cause.split())})" for cause, count in delivery.left_out.items()]
    if rest := sum(list(delivery.left_out.values())[_MOST_CAUSES:]):
        causes[_MOST_CAUSES:] = [f"{rest:,} (other causes)"]
    return f"{words}; left out: {', '.join(causes) or 'none'}"
