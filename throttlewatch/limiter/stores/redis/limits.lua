-- All of one request's policies, atomically and on the server's clock. The arithmetic is that of algorithms/.
--
-- KEYS     a counter for each claim; the set of counters that refunds have reopened; the request's record, if any
-- ARGV[1]  'take', 'look', 'give', 'reset' or 'renew'
-- ARGV[2]  the idempotency key, which names that record and the request's leases
-- ARGV[3]  for each claim, nine packed doubles (see TERMS); for a concurrency policy the period is the lease's length
-- ARGV[4]  for 'give', when the claims were taken; for 'reset', how long to keep its record; else the time at which
--          the caller stops waiting, or 0
-- ARGV[5]  for each claim, the wait of a refusal that the caller knows of, as a packed double; or nothing
-- Reply    packed 64-bit integers: the time, then the wait, what remains and the reset time of each claim
--
-- For 'renew', KEYS are concurrency counters, and from ARGV[2] come a lease for each and then the leases' length.
local time = redis.call('TIME')
local now = time[1] * 1000000 + time[2]
local action, lease = ARGV[1], ARGV[2]
local taken_at -- Of the charge that is being given back.
local spread = unpack
local pack, unpack, ceil, floor, max, min = struct.pack, struct.unpack, math.ceil, math.floor, math.max, math.min
local TERMS = '<ddddddddd' -- algorithm, enforced, refundable, limit, period, capacity, step, token_ticks, cost
local MINUTE, DAY, UPHELD = 60000000, 86400000000, -1

local function ttl(microseconds)
  return ceil(microseconds / 1000) + 1000
end

-- Each algorithm returns wait, remaining and reset. For 'take' it charges, whether or not there is room.

local function fixed_window(action, key, state, limit, period, _, _, _, cost)
  local opened, used = now, 0
  if state then
    opened, used = unpack('<dd', state)
    if now - opened >= period then opened, used = now, 0 end
  end
  local reset = opened + period - now
  if action == 'look' then
    return used + cost > limit and reset or 0, max(0, limit - used), used > 0 and reset or 0
  elseif action == 'give' then
    if opened > taken_at then return end
    cost = -cost
  end
  used = used + cost
  if used > 0 then redis.call('SET', key, pack('<dd', opened, used), 'PX', ttl(reset)) else redis.call('DEL', key) end
  return 0, limit - used, reset
end

-- The day on which a month begins, with months counted from March of the year 0, so that a leap day ends its year.
local function first_day(month)
  local year = floor(month / 12)
  local leap_days = floor(year / 4) - floor(year / 100) + floor(year / 400)
  return 365 * year + leap_days + floor((153 * (month % 12) + 2) / 5) - 719468
end

-- The state is the start and the use of the month that was last charged, and perhaps of another.
local function calendar_month(action, key, state, limit, _, _, _, _, cost)
  local today = floor(now / DAY)
  local month = floor((today + 719468) / 30.436875) + 1
  while first_day(month) > today do month = month - 1 end
  local start = first_day(month) * DAY
  local reset = first_day(month + 1) * DAY - now
  local used, other, used_then = 0, 0, 0
  if state then
    local opened
    opened, used, other, used_then = unpack('<dddd', state .. pack('<dd', 0, 0))
    if opened ~= start then used, other, used_then = other == start and used_then or 0, opened, used end
  end
  if action == 'look' then
    return used + cost > limit and reset or 0, max(0, limit - used), used > 0 and reset or 0
  elseif action == 'give' and start > taken_at then
    return
  end
  used = max(0, used + (action == 'take' and cost or -cost))
  redis.call('SET', key, pack('<dddd', start, used, other, used_then), 'PX', ttl(max(start, other) + 32 * DAY - now))
  return 0, limit - used, reset
end

-- The state is the total, then a time and a cost for each entry, oldest first.
local function sliding_window(action, key, state, limit, period, _, grain, _, cost)
  state = state or pack('<d', 0)
  local used, first, oldest = unpack('<d', state), 9, nil
  while first < #state do
    local at, count = unpack('<dd', state, first)
    if now - at < period then oldest = at break end
    used, first = used - count, first + 16
  end
  local function stamp(at) return grain > 0 and at + (grain - math.fmod(at, grain)) % grain or at end

  if action == 'look' then
    local wait, excess = 0, used + cost - limit
    if cost > limit then wait, excess = period, 0 end
    while excess > 0 do
      local at, count = unpack('<dd', state, first)
      wait, excess, first = at + period - now, excess - count, first + 16
    end
    return wait, max(0, limit - used), oldest and oldest + period - now or 0
  end

  local position, at, count = #state - 15, -1, 0
  if oldest then at, count = unpack('<dd', state, position) end
  local newest = at
  if action == 'give' then
    if not oldest or oldest > stamp(taken_at) or newest < taken_at then return end
    while position > first and unpack('<d', state, position - 16) >= taken_at do position = position - 16 end
    at, count = unpack('<dd', state, position)
    cost = -min(cost, count)
  elseif now > newest then
    position, at, count = #state + 1, stamp(now), 0
  end
  local entry = count + cost > 0 and pack('<dd', at, count + cost) or ''
  state = pack('<d', used + cost) .. state:sub(first, position - 1) .. entry .. state:sub(position + 16)
  redis.call('SET', key, state, 'PX', ttl(period + grain))
  return 0, limit - used - cost, (oldest or at) + period - now
end

-- The state is a time, the ticks owed then, and the ticks in a token then. One more byte marks a debt.
local function token_bucket(action, key, state, _, period, capacity, ticks_per_us, token_ticks, cost)
  local full, owed = capacity * token_ticks, 0
  if state then
    local at, owed_then, token_ticks_then = unpack('<ddd', state)
    if token_ticks_then ~= token_ticks then owed_then = floor(owed_then * token_ticks / token_ticks_then) end
    owed = max(0, (#state > 24 and owed_then or min(owed_then, full)) - max(0, now - at) * ticks_per_us)
  end
  local wait = 0
  if action == 'look' then
    wait = cost > capacity and period or max(0, ceil((owed + cost * token_ticks - full) / ticks_per_us))
  else
    owed = max(0, min(owed + (action == 'take' and cost or -cost) * token_ticks, full + 366 * DAY * ticks_per_us))
    state = pack('<ddd', now, owed, token_ticks) .. (owed > full and '-' or '')
    redis.call('SET', key, state, 'PX', ttl(owed / ticks_per_us))
  end
  local remaining = max(0, floor((full - owed) / token_ticks))
  return wait, remaining, owed > 0 and ceil(((remaining + 1) * token_ticks - (full - owed)) / ticks_per_us) or 0
end

-- The key is a sorted set of leases, scored by when they run out.
local function concurrency(action, key, _, limit, period)
  if action == 'give' then return redis.call('ZREM', key, lease) end
  if action == 'take' then
    redis.call('ZADD', key, now + period, lease)
    redis.call('PEXPIRE', key, ttl(period))
  else
    redis.call('ZREMRANGEBYSCORE', key, '-inf', now)
  end
  local remaining = max(0, limit - redis.call('ZCARD', key))
  return remaining == 0 and not redis.call('ZSCORE', key, lease) and 1000000 or 0, remaining, 0
end

if action == 'renew' then
  local period = tonumber(ARGV[#ARGV])
  for i, key in ipairs(KEYS) do
    redis.call('ZADD', key, 'XX', now + period, ARGV[i + 1])
    redis.call('PEXPIRE', key, ttl(period))
  end
  return ''
end

local algorithms = {fixed_window, sliding_window, token_bucket, concurrency, calendar_month}
local claims = #ARGV[3] / 72
local reopened, record = KEYS[claims + 1], KEYS[claims + 2]
local states = redis.call('MGET', spread(KEYS, 1, claims))
local reply = {pack('<i8', now)}

local function terms(i)
  return unpack(TERMS, ARGV[3], i * 72 - 71)
end

local function run(action, i)
  local algorithm, _, _, limit, period, capacity, step, token_ticks, cost = terms(i)
  return algorithms[algorithm](action, KEYS[i], states[i], limit, period, capacity, step, token_ticks, math.abs(cost))
end

local function keep(key, microseconds)
  if redis.call('PTTL', key) < ttl(microseconds) then redis.call('PEXPIRE', key, ttl(microseconds)) end
end

if action == 'reset' then
  local is_first = redis.call('SET', record, 1, 'NX', 'PX', ttl(tonumber(ARGV[4])))
  for i = 1, claims do
    if is_first then
      local period = select(5, terms(i)) + DAY
      redis.call('DEL', KEYS[i])
      redis.call('ZADD', reopened, now + period, KEYS[i])
      keep(reopened, period)
    end
    reply[i + 1] = pack('<i8i8i8', 0, 0, 0)
  end
  return table.concat(reply)
end

-- A record holds, by counter, when a refundable charge was taken; or 0 if its refund came first. For any other charge
-- it holds 0 once that has been settled. A negative cost is one to add.
if action == 'give' then
  for i = 1, claims do
    local algorithm, _, refundable, _, _, _, _, _, cost = terms(i)
    local is_due = true
    refundable = refundable == 1
    taken_at = tonumber(refundable and (redis.call('HGET', record, KEYS[i]) or 0) or ARGV[4])
    if algorithms[algorithm] ~= concurrency and (not refundable or taken_at == 0) then
      is_due = redis.call('HSET', record, KEYS[i], 0) == 1 and not refundable
      keep(record, refundable and MINUTE or 15 * MINUTE)
    end
    if is_due then
      local _, remaining, reset = run('look', i)
      if remaining == 0 and reset > 0 and cost > 0 then
        redis.call('ZADD', reopened, now + reset, KEYS[i])
        redis.call('ZREMRANGEBYSCORE', reopened, '-inf', now)
        keep(reopened, reset)
      end
      run(cost > 0 and 'give' or 'take', i)
      if refundable then redis.call('HDEL', record, KEYS[i]) end
      states[i] = redis.call('MGET', KEYS[i])[1]
    end
    reply[i + 1] = pack('<i8i8i8', run('look', i))
  end
  return table.concat(reply)
end

if ARGV[4] ~= '0' and now > tonumber(ARGV[4]) then return reply[1] end

local room, admitted = {}, action == 'take'
for i = 1, claims do
  local _, enforced, refundable = terms(i)
  local wait, remaining, reset = run('look', i)
  local known = ARGV[5] ~= '' and unpack('<d', ARGV[5], i * 8 - 7) or 0
  if refundable == 1 and record and redis.call('HEXISTS', record, KEYS[i]) == 1 then
    wait = 0
  else
    if known > 0 and remaining > 0 and tonumber(redis.call('ZSCORE', reopened, KEYS[i]) or 0) < now then
      wait, remaining, reset = max(wait, known), UPHELD, known
    end
    room[i] = wait == 0
  end
  reply[i + 1] = pack('<i8i8i8', wait, remaining, reset)
  if wait > 0 and enforced == 1 then admitted = false end
end
for i = 1, claims do
  if admitted and room[i] then
    local _, _, refundable, _, period = terms(i)
    reply[i + 1] = pack('<i8i8i8', run('take', i))
    if refundable == 1 then
      redis.call('HSET', record, KEYS[i], string.format('%.0f', now))
      keep(record, min(max(period, MINUTE), DAY))
    end
  end
end
return table.concat(reply)
