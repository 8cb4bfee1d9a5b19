"""This part's keys in the settings file. Imports no server package, so that any install can check a file."""

from typing import Annotated, Literal

from pydantic import BaseModel, Field, IPvAnyNetwork, SecretStr, field_validator

from throttlewatch.events.delivery.kafka_url import KafkaUrl

Days = Annotated[int, Field(ge=1, le=7300)]


class IngestSettings(BaseModel):
    kafka: SecretStr | None = None
    kafka_group: Annotated[str, Field(min_length=1)] | None = None
    kafka_partitions: Annotated[int, Field(ge=1, le=10_000)] = 12
    kafka_session_seconds: Annotated[int, Field(ge=6, le=300)] = 10
    otlp_trusted_proxies: list[Literal["private", "cloudflare", "fastly"] | IPvAnyNetwork] = []
    # Unset, these leave the store as it is: a process started without the file must not shorten its retention.
    retention_days: Days | None = None
    snapshot_retention_days: Days | None = None
    usage_retention_days: Days | None = None

    @field_validator("kafka")
    @classmethod
    def _is_kafka_url(cls, url: SecretStr | None) -> SecretStr | None:
        if url:
            KafkaUrl.parse(url.get_secret_value())
        return url

    def retention(self) -> dict[str, int]:
        """Days by table, where they are set."""
        names = "rejections", "attempts", "heartbeats", "demand", "dead_letters", "log_refusals", "matched_refusals"
        tables = dict.fromkeys(names, self.retention_days)
        tables |= dict.fromkeys(("snapshots", "policy_reports", "change_entries"), self.snapshot_retention_days)
        tables |= dict.fromkeys(["usage_entries"], self.usage_retention_days or self.retention_days)
        return {table: days for table, days in tables.items() if days}
