"""Which plan each caller of a log is on, since a log does not say."""

import csv
from dataclasses import dataclass
from pathlib import Path
from typing import Self

from throttlewatch import ThrottlewatchError
from throttlewatch.limiter.policies.addresses import Address, Addresses
from throttlewatch.limiter.policies.values import plan_name
from throttlewatch.text import fold

_LONGEST_FILE_BYTES = 2**28


@dataclass(frozen=True)
class CallerPlans:
    by_caller: dict[str, str]
    default: str

    @classmethod
    def read(cls, path: Path | None, default: str) -> Self:
        """`path` is a CSV file with a user or an address, then its plan. A heading names nobody, and does no harm."""
        plans, addresses = cls({}, plan_name(default)), Addresses(128)
        if path is None:
            return plans
        try:
            if path.stat().st_size > _LONGEST_FILE_BYTES:
                raise ValueError("it is larger than 256 MiB")
            with path.open(encoding="utf-8-sig", newline="") as file:
                for row in (rows := csv.reader(file, skipinitialspace=True, strict=True)):
                    if len(cells := [cell for cell in row if cell.strip()]) not in (0, 2):
                        raise ValueError(f"line {rows.line_num} must be a user or an address, a comma, and a plan")
                    if cells:
                        address, plan = addresses[cells[0]], plan_name(cells[1])
                        caller = address.text if address.number >= 0 else fold(cells[0])
                        if plans.by_caller.setdefault(caller, plan) != plan:
                            raise ValueError(f"line {rows.line_num} gives a second plan to {caller!r}")
        except UnicodeError:
            raise ThrottlewatchError(f"{path}: save it as UTF-8") from None
        except (OSError, ValueError, csv.Error) as error:
            raise ThrottlewatchError(f"{path}: {getattr(error, 'strerror', error)}") from None
        return plans

    def of(self, user: str | None, address: Address) -> str:
        return self.by_caller.get(fold(user or "")) or self.by_caller.get(address.text, self.default)
