-- Rollups are projections: each is stored with the rows that it sums, so the two cannot disagree.
-- ClickHouse uses one only for a query that names the same expressions; analytics/pages/scope.py writes such queries.
ALTER TABLE rejections ADD PROJECTION IF NOT EXISTS by_hour
(
    SELECT toStartOfHour(ts), service, policy, endpoint, enforced, origin,
        roundDown(ifNull(retry_after, -1), [-1, 0, 1, 2, 5, 10, 30, 60, 300, 900, 3600]), count()
    GROUP BY toStartOfHour(ts), service, policy, endpoint, enforced, origin,
        roundDown(ifNull(retry_after, -1), [-1, 0, 1, 2, 5, 10, 30, 60, 300, 900, 3600])
);

ALTER TABLE rejections ADD PROJECTION IF NOT EXISTS by_caller
(
    SELECT client, ip, service, policy, key_kind, enforced, toStartOfDay(ts), count()
    GROUP BY client, ip, service, policy, key_kind, enforced, toStartOfDay(ts)
);

ALTER TABLE snapshots ADD PROJECTION IF NOT EXISTS by_hour
(
    SELECT toStartOfHour(ts), service, policy, endpoint, origin, isNull(requests),
        sum(requests), sum(rejected), sum(would_reject)
    GROUP BY toStartOfHour(ts), service, policy, endpoint, origin, isNull(requests)
);
