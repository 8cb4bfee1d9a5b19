-- A batch's part keeps all its columns in one file. With a file for each, an insert would wait for 140 to be synced.
ALTER TABLE rejections MODIFY SETTING min_bytes_for_wide_part = 67108864;

-- One statement, since ClickHouse checks every projection anew at each.
ALTER TABLE rejections

-- The rejections once more, with each address's together. A client or a network is read by way of its addresses.
ADD PROJECTION IF NOT EXISTS in_address_order
(
    SELECT ip, client, ts, service, policy, endpoint, enforced, origin, key, key_kind, retry_after, user, target,
        user_agent, country, asn, as_name
    ORDER BY ip, client, ts
),

ADD PROJECTION IF NOT EXISTS by_address
(
    SELECT ip, client, user, user_agent, forwarded_for, country, asn, as_name, service, policy, endpoint, key_kind,
        enforced, origin, toStartOfDay(ts), count(), min(ts), max(ts)
    GROUP BY ip, client, user, user_agent, forwarded_for, country, asn, as_name, service, policy, endpoint, key_kind,
        enforced, origin, toStartOfDay(ts)
),

-- Who was refused in each month, and from when to when. Its first key is the network, as queries/pages/scope.py has it.
ADD PROJECTION IF NOT EXISTS by_month
(
    SELECT IPv6CIDRToRange(toIPv6OrDefault(ip), if(ip LIKE '%.%', 120, 48)).1, ip, client, user, country, asn,
        service, policy, endpoint, key_kind, enforced, toYYYYMM(ts), count(), min(ts), max(ts)
    GROUP BY IPv6CIDRToRange(toIPv6OrDefault(ip), if(ip LIKE '%.%', 120, 48)).1, ip, client, user, country, asn,
        service, policy, endpoint, key_kind, enforced, toYYYYMM(ts)
),

ADD PROJECTION IF NOT EXISTS by_request
(
    SELECT toStartOfHour(ts), service, policy, endpoint, enforced, origin, user_agent, target, path, count()
    GROUP BY toStartOfHour(ts), service, policy, endpoint, enforced, origin, user_agent, target, path
),

-- Who aimed at each target. Rows with no target leave their caller out, and so sum to almost nothing.
-- A WHERE would not do: a part with no target would lack the projection, and never merge with those that have it.
ADD PROJECTION IF NOT EXISTS by_target
(
    SELECT target, if(empty(target), '', ip), if(empty(target), '', client), if(empty(target), '', country),
        if(empty(target), 0, asn), if(empty(target), '', as_name), service, policy, endpoint, key_kind, enforced, origin,
        toStartOfHour(ts), roundDown(ifNull(retry_after, -1), [-1, 0, 1, 2, 5, 10, 30, 60, 300, 900, 3600]), count()
    GROUP BY target, if(empty(target), '', ip), if(empty(target), '', client), if(empty(target), '', country),
        if(empty(target), 0, asn), if(empty(target), '', as_name), service, policy, endpoint, key_kind, enforced, origin,
        toStartOfHour(ts), roundDown(ifNull(retry_after, -1), [-1, 0, 1, 2, 5, 10, 30, 60, 300, 900, 3600])
),

ADD INDEX IF NOT EXISTS request_ids request_id TYPE bloom_filter(0.01),
ADD INDEX IF NOT EXISTS trace_ids trace_id TYPE bloom_filter(0.01);

-- This returns at once. ClickHouse goes through the stored parts in the background, and carries on after a restart.
ALTER TABLE rejections
    MATERIALIZE PROJECTION in_address_order,
    MATERIALIZE PROJECTION by_address,
    MATERIALIZE PROJECTION by_month,
    MATERIALIZE PROJECTION by_request,
    MATERIALIZE PROJECTION by_target,
    MATERIALIZE INDEX request_ids,
    MATERIALIZE INDEX trace_ids
    SETTINGS mutations_sync = 0;
