"""Telling the lines of a log that were imported before from those that are new.

A log is known by its content, never by its name: it is a chain of pieces, each identified by a hash of its lines and
of the piece before it. Only lines that hold a record take part, so line ends, empty lines, unreadable lines and
wrapping make no difference. A file with lines of several formats is a log for each.
"""

import hashlib
from collections import defaultdict
from collections.abc import Sequence

from throttlewatch.analytics.writing.log_ledger import LogLedger, Piece
from throttlewatch.ingest.logs.blocks import WaitingLines, marks_of
from throttlewatch.ingest.logs.old_ledger import MAX_GAP_LINES, ledger_forms

START = Piece()
"""What comes before a log's first piece."""

_MARK_LENGTH = 4
_EDITED_SHARE = 0.9
_EDITED_LINES = 10


def _identify(parent: Piece, texts: Sequence[str]) -> str:
    """By `texts` joined with line ends."""
    digest = hashlib.sha256(parent.id.encode())
    for at, text in enumerate(texts):
        digest.update(b"\n" if at else b"")
        digest.update(text.encode())
    return digest.hexdigest()[:24]


def _distinct(marks: str) -> set[str]:
    return {marks[at : at + _MARK_LENGTH] for at in range(0, len(marks), _MARK_LENGTH)}


class Chain:
    """A place in a log's chain of pieces. Each method takes the lines that come after that place."""

    def __init__(self, ledger: LogLedger) -> None:
        self._ledger = ledger
        self._branches: list[Piece] = []
        self.last = START
        self.reached: dict[str, int] = {}
        """For each stem on the way here, the record after its last."""

    def move_past(self, piece: Piece) -> None:
        self.last = piece
        self.reached[piece.stem] = piece.first_record + piece.records

    def pass_known(self, lines: WaitingLines) -> list[tuple[Piece, int]]:
        """Move past the whole pieces with which `lines` begin. Returns each, with how many of the lines it covers."""
        passed: list[tuple[Piece, int]] = []
        position = 0
        while position < len(lines):
            if not passed or not self.last.parent:
                after = self._pieces_by_parent(lines, position)
            self._branches = after.get(self.last.id, [])
            for piece in self._branches:
                if count := self._covered_by(piece, lines, position):
                    passed.append((piece, count))
                    position += count
                    self.move_past(piece)
                    break
            else:
                break
        return passed

    def _covered_by(self, piece: Piece, lines: WaitingLines, position: int) -> int:
        if position + piece.records <= len(lines):
            for texts, count in ledger_forms(lines.whole, position, piece.records):
                # A piece's last line may have been unfinished, so only its first `size` characters are compared.
                if len(texts) == piece.records and _identify(self.last, ["\n".join(texts)[: piece.size]]) == piece.id:
                    return count
        return 0

    def _pieces_by_parent(self, lines: WaitingLines, position: int) -> dict[str, list[Piece]]:
        if self.last is START:
            pieces = self._ledger.first_pieces([marks_of(texts) for texts, _ in ledger_forms(lines.whole, 0, 1)])
        else:
            start = self.last.first_record + self.last.records
            pieces = self._ledger.pieces(self.last.log, start, start + len(lines) - position)
        by_parent = defaultdict(list)
        for piece in sorted(pieces, key=lambda piece: -piece.size):
            by_parent[piece.parent].append(piece)
        return by_parent

    def enclosing(self, lines: WaitingLines) -> Piece | None:
        """After `pass_known`: the known piece of which the remaining lines are only the beginning."""
        rivals = [piece for piece in self._branches if piece.records > 1]
        for texts, count in ledger_forms(lines.whole, 0, len(lines)) if rivals else ():
            own = marks_of(texts)
            for piece in rivals:
                is_longer = piece.records > len(texts) and len(lines) - count <= MAX_GAP_LINES
                if is_longer and self._ledger.marks(piece).startswith(own):
                    return piece
        return None

    def resembled(self, lines: WaitingLines) -> Piece | None:
        """After `pass_known`: the known piece of which the remaining lines are an edited copy."""
        rivals = [piece for piece in self._branches if piece.records >= _EDITED_LINES]
        for texts, _ in ledger_forms(lines.whole, 0, len(lines)) if rivals else ():
            own = _distinct(marks_of(texts))
            for piece in rivals:
                theirs = _distinct(self._ledger.marks(piece))
                if len(theirs) >= _EDITED_LINES and len(theirs & own) >= _EDITED_SHARE * len(theirs):
                    return piece
        return None

    def next_piece(self, lines: WaitingLines) -> Piece:
        """After `pass_known`: a piece for new lines. One that parts from a known log gets sources of its own."""
        texts, marks = [each.text for each in lines.digests], "".join(each.marks for each in lines.digests)
        last = self.last
        identity = _identify(last, texts)
        own_stem = last is START or bool(self._branches)
        return Piece(
            log=last.log or identity,
            id=identity,
            parent=last.id,
            first_record=last.first_record + last.records,
            records=len(lines),
            size=sum(map(len, texts)) + len(texts) - 1,
            first_mark=marks[:_MARK_LENGTH],
            stem=identity if own_stem else last.stem,
            next_seq=0 if own_stem else last.next_seq,
            marks=marks,
        )
