apiVersion: v2
name: throttlewatch
description: Throttlewatch's ingest, alerts and dashboard, on your own Kafka, ClickHouse and PostgreSQL
type: application
version: 0.3.0
appVersion: 0.3.0
kubeVersion: ">=1.30.0-0"
