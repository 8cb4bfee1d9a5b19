"""This part's keys in the settings file. Imports no server package until there is a report to check."""

from datetime import tzinfo
from typing import TYPE_CHECKING, Annotated, Literal, Self

from pydantic import BaseModel, BeforeValidator, ConfigDict, Field, ValidationInfo, field_validator, model_validator

from throttlewatch.alerts.settings import AlertSettings
from throttlewatch.config.fields import Words
from throttlewatch.config.zones import named_zone
from throttlewatch.times import SECOND_MS, to_time

if TYPE_CHECKING:
    from throttlewatch.reports.schedule import CronSchedule

_LONGEST_NAME = 100


class ScheduledReport(BaseModel):
    model_config = ConfigDict(extra="forbid")

    sql: str | None = None
    builtin: Annotated[Literal["weekly"] | None, BeforeValidator(lambda name: name and str(name).lower())] = None
    at: str
    timezone: str = "UTC"
    to: Annotated[Words, Field(min_length=1)]

    @property
    def zone(self) -> tzinfo:
        return named_zone(self.timezone)

    @property
    def schedule(self) -> "CronSchedule":
        from throttlewatch.reports.schedule import CronSchedule

        return CronSchedule(self.at, self.zone)

    def next_run(self, now: float) -> str:
        due = to_time(self.schedule.following(round(now * SECOND_MS))).astimezone(self.zone)
        return f"next goes to {', '.join(self.to)} on {due:%a %F at %R}, {self.timezone}"

    @field_validator("at", mode="before")
    @classmethod
    def _is_cron(cls, text: object) -> str:
        from throttlewatch.reports.schedule import cron_expression

        return cron_expression(str(text))

    @field_validator("timezone")
    @classmethod
    def _is_zone(cls, text: str) -> str:
        return str(named_zone(text))

    @field_validator("to")
    @classmethod
    def _each_once(cls, names: list[str]) -> list[str]:
        return list(dict.fromkeys(names))

    @model_validator(mode="after")
    def _has_one_source(self) -> Self:
        if bool(self.sql) == bool(self.builtin):
            raise ValueError("give either `sql` or `builtin: weekly`")
        return self


class ReportSettings(AlertSettings, BaseModel):
    reports: dict[str, ScheduledReport] = {}

    @field_validator("reports")
    @classmethod
    def _have_real_names(cls, reports: dict[str, ScheduledReport], info: ValidationInfo) -> dict[str, ScheduledReport]:
        for name, report in reports.items():
            if not (0 < len(name) <= _LONGEST_NAME and name.isprintable()):
                raise ValueError(f"a report's name is 1 to {_LONGEST_NAME} printable characters")
            if unknown := [one for one in report.to if one not in info.data.get("receivers", report.to)]:
                raise ValueError(f"{name} goes to {unknown[0]}, but no receiver is named so")
        return reports
