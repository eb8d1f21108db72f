"""What a worker process prints, on its way to run.log."""

import logging
import os
import re
import tempfile

_MOST_BYTES = 2**15  # from each end of what one call prints
_COLOUR = re.compile(r"\x1b\[[\d;]*m")

log = logging.getLogger(__name__)


class Output:
    def __init__(self) -> None:
        self.file = tempfile.TemporaryFile(buffering=0)  # noqa: SIM115 (lives as long as the process)
        self._passed_on = 0
        self.last_line = ""

    def pass_on(self, heading: str) -> None:
        """Logs what is new. Of a flood, only the beginning and the end."""
        descriptor, start = self.file.fileno(), self._passed_on
        self._passed_on = end = os.fstat(descriptor).st_size
        if (left_out := end - start - 2 * _MOST_BYTES) > 0:
            head, tail = (os.pread(descriptor, _MOST_BYTES, offset) for offset in (start, end - _MOST_BYTES))
            printed = b"%b\n[%d bytes left out]\n%b" % (head, left_out, tail)
        else:
            printed = os.pread(descriptor, max(end - start, 0), start)
        if text := _COLOUR.sub("", printed.decode(errors="replace")).strip():
            log.debug("%s:\n%s", heading, text)
            # What faulthandler adds to a crash says where it was, and the line before it why.
            self.last_line = text.partition("Fatal Python error")[0].strip().rpartition("\n")[2][-400:]

    def clear(self) -> None:
        self.file.truncate(0)
        self.file.seek(0)  # the process shares this position
        self._passed_on, self.last_line = 0, ""
